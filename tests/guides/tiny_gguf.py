"""A model that the real llama.cpp can serve with no download: a token for each letter, and random weights."""

import random
import string
import struct

WIDTH = 32
_U32, _I32, _F32, _STRING, _ARRAY = 4, 5, 6, 8, 9


def _text(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _array(kind, items):
    return struct.pack("<IIQ", _ARRAY, kind, len(items)) + b"".join(items)


def write(path):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *string.ascii_letters]
    kinds = [2, 3, 3, *[6] * 256, *[1] * len(string.ascii_letters)]  # unknown, control, byte, normal
    sizes = {"context_length": 256, "embedding_length": WIDTH, "feed_forward_length": WIDTH, "block_count": 1}
    settings = {f"llama.{name}": struct.pack("<II", _U32, size) for name, size in sizes.items()}
    settings |= {
        "general.architecture": struct.pack("<I", _STRING) + _text("llama"),
        "llama.attention.head_count": struct.pack("<II", _U32, 1),
        "llama.attention.layer_norm_rms_epsilon": struct.pack("<If", _F32, 1e-5),
        "tokenizer.ggml.model": struct.pack("<I", _STRING) + _text("llama"),
        "tokenizer.ggml.tokens": _array(_STRING, [_text(token) for token in tokens]),
        "tokenizer.ggml.token_type": _array(_I32, [struct.pack("<i", kind) for kind in kinds]),
    }

    def noise(rows, gauss=random.Random(0).gauss):  # noqa: B008
        return [[gauss(0, 1) for _ in range(WIDTH)] for _ in range(rows)]

    tensors = {"token_embd": noise(len(tokens))}
    # Only letters get any weight in the output, since random bytes are not valid UTF-8.
    tensors["output"] = [[0] * WIDTH] * kinds.index(1) + [[9 * x for x in row] for row in noise(kinds.count(1))]
    tensors |= {name: [[1] * WIDTH] for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")}
    for name in "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down":
        tensors[f"blk.0.{name}"] = noise(WIDTH)

    head = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(settings))
    head += b"".join(_text(name) + value for name, value in settings.items())
    data = b""
    for name, rows in tensors.items():
        head += _text(f"{name}.weight") + struct.pack("<IQQIQ", 2, WIDTH, len(rows), 0, len(data))
        data += b"".join(struct.pack(f"<{WIDTH}f", *row) for row in rows)
    path.write_bytes(head + bytes(-len(head) % 32) + data)
