"""A stand-in for llama-server and vLLM that misbehaves as the STANDIN_* variables say.

It refuses what llama.cpp 9222 refuses or, given `serve`, what vLLM 0.19.1 does: a site's `command` may be that old.
"""

import ctypes
import io
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
import wave
from collections import Counter, deque
from email import message_from_bytes
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs

BEGAN, ADAPTERS, SEEN, COUNTS = time.time(), set(), deque(maxlen=1000), Counter()
LOADING_SINCE = time.monotonic()


def setting(name, default=""):
    return os.environ.get(f"STANDIN_{name}", default)


def fault():
    """What a test has told this one process to do with requests, while /health stays fine: "fail" or "hang"."""
    path = Path(setting("FAULTS"), str(os.getpid()))
    return path.read_text() if setting("FAULTS") and path.exists() else setting("FAULT")


def access(path):
    """How the process can use a file, and the size of its file system."""
    if not os.path.exists(path):
        return None
    system = os.statvfs(path)
    return {"writable": not system.f_flag & os.ST_RDONLY, "bytes": system.f_blocks * system.f_frsize}


def form(headers, body):
    parts = message_from_bytes(f"Content-Type: {headers['Content-Type']}\r\n\r\n".encode() + body).get_payload()
    fields = {part.get_param("name", header="Content-Disposition"): part.get_payload(decode=True) for part in parts}
    return fields | {"model": fields["model"].decode()}


def transcription(request):
    with wave.open(io.BytesIO(request["file"])) as sound:
        return {"text": f"{sound.getnframes() / sound.getframerate()} seconds"}


ANSWERS = {  # for a model that serves one route only
    "/v1/completions": lambda request: {"choices": [{"text": request["prompt"]}]},
    "/v1/embeddings": lambda _: {"data": [{"embedding": json.loads(setting("VECTOR", "[0.6, 0.8]"))}]},
    "/v1/rerank": lambda _: {"results": [{"index": 0, "relevance_score": 0.5}]},
    "/v1/audio/transcriptions": transcription,
}
SLOTS = threading.Semaphore(int(setting("SLOTS", "100000")))


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, timeout = "HTTP/1.1", True, 60

    def log_message(self, *_):
        pass

    def answer(self, status, body, text_type=None):
        self.send_response(status)
        self.send_header("Content-Type", text_type or "application/json")
        self.send_header("Content-Length", str(len(data := (body if text_type else json.dumps(body)).encode())))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        if self.path.startswith("/files?"):
            return self.answer(200, {path: access(path) for path in parse_qs(self.path[7:])["path"]})
        if self.path == "/health":
            loading = time.monotonic() < LOADING_SINCE + float(setting("LOADS", "0")) or (
                setting("GATE") and not Path(setting("GATE")).exists()
            )
            return self.answer(503 if loading else 200, {})
        if self.path == "/metrics" and setting("METRICS"):
            return self.answer(200, setting("METRICS"), "text/plain; version=0.0.4")
        if self.path == "/v1/models":
            return self.answer(200, {"data": [{"id": "m", "max_model_len": int(setting("CONTEXT", "2048"))}]})
        if self.path.startswith("/say/"):
            print(self.path[5:], flush=True)
        own = {"argv": sys.argv[1:], "env": dict(os.environ), "uid": os.getuid(), "workers": WORKERS, "began": BEGAN}
        return self.answer(200, own | {"adapters": sorted(ADAPTERS), "seen": list(SEEN), "counts": COUNTS})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = form(self.headers, body) if self.headers.get_content_maintype() == "multipart" else json.loads(body)
        SEEN.append({"headers": dict(self.headers), "model": request.get("model"), "path": self.path})
        key = os.environ.get("LLAMA_API_KEY") or os.environ.get("VLLM_API_KEY")
        if key and self.headers["Authorization"] != f"Bearer {key}":
            return self.answer(401, {"error": {"message": "wrong key"}})
        if self.path.endswith("_lora_adapter"):
            return self.change_adapters(request)
        while fault() == "hang":
            time.sleep(0.05)
        if fault() == "fail":
            return self.answer(500, {"error": {"message": "it failed"}})
        if request.get("response_format") == b"text" and self.path == setting("SERVES"):
            return self.answer(200, transcription(request)["text"], "text/plain; charset=utf-8")
        if self.path == "/v1/audio/speech" == setting("SERVES"):
            return self.answer(200, f"RIFF {request['input']}", "audio/wav")
        if "stream_options" in request and setting("STRICT"):
            return self.answer(422, {"detail": "Unexpected keys in the request: {'stream_options'}"})
        self.includes_usage = (request.get("stream_options") or {}).get("include_usage")
        if setting("SERVES"):
            return (
                self.answer(200, ANSWERS[self.path](request))
                if self.path == setting("SERVES")
                else self.answer(404, {})
            )
        scaled = [each for each in request.get("lora", ()) if each["scale"]]
        if setting("BAD_ADAPTER") and (scaled or f":{setting('BAD_ADAPTER')}" in request["model"]):
            return self.answer(500, {"error": {"message": "the adapter failed"}})
        if "messages" not in request or (":" in request["model"] and request["model"] not in ADAPTERS):
            return self.answer(404, {"detail": "Not Found"})
        while setting("GATHERS") and request.get("stream") and not Path(setting("GATHERS")).exists():
            time.sleep(1)
        with SLOTS:
            return self.chat(request["messages"][-1]["content"].split(), request.get("stream"), request["model"])

    def change_adapters(self, request):
        loads = "lora_path" in request
        if loads and not Path(request["lora_path"], "adapter_model.safetensors").exists():
            return self.answer(404, {"error": "no weights"})
        (ADAPTERS.add if loads else ADAPTERS.remove)(request["lora_name"])
        return self.answer(200, {})

    def chat(self, words, stream, model):
        """Echoes the words. Some words are also commands: wait, pause, break, refuse, flood, fail, crash."""
        words = (setting("SAYS").split() or words) + ["break"] * bool(stream and setting("BREAKS_STREAMS"))
        if "crash" in words:
            os._exit(1)
        if "fail" in words or setting("FAILS_ON") in words:
            return self.answer(500, {"error": {"message": "it failed"}})
        if setting("HANGS_ON") in words and not self.wait():
            return None
        if "refuse" in words:
            return self.answer(400, {"error": {"message": "too long", "type": "BadRequestError", "param": "top_p"}})
        self.close_connection = setting("HANGS_UP_ON") in words
        if stream and not self.close_connection:
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
        if self.close_connection:
            words = []
        for word in words:
            event = f"data: {json.dumps({'id': str(os.getpid()), 'choices': [{'delta': {'content': f'{word} '}}]})}\n\n"
            if word == "break":  # in mid-event, and cleanly, as llama.cpp does on SIGTERM
                return self.chunk(event[:20]), self.chunk("")
            if stream:
                self.chunk(event)
            while word == "flood":
                self.chunk(event * 1000)
                COUNTS["flooded"] += 1000 * len(event)
            time.sleep(0.01 if word == "pause" else 0)
            if word == "wait" and not self.wait():
                return None
        if self.close_connection:
            return None
        usage = {"prompt_tokens": 3, "completion_tokens": len(words)}
        if stream:
            counts = f"data: {json.dumps({'choices': [], 'usage': usage})}\n\n" if self.includes_usage else ""
            return self.chunk(f"{counts}data: [DONE]\n\n"), self.chunk("")
        choices = [{"message": {"content": " ".join(words)}}]
        return self.answer(200, {"id": str(os.getpid()), "model": model, "choices": choices, "usage": usage})

    def chunk(self, text):
        self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())

    def wait(self):
        """Says whether the client is still there."""
        while not (setting("RESUME") and Path(setting("RESUME")).exists()):
            if select.select([self.connection], [], [], 0.02)[0]:
                COUNTS["abandoned"] += 1
                return False
        return True


def flag(name, default=None):
    values = [value for given, value in zip(sys.argv, sys.argv[1:]) if given == name]  # noqa: B905 - Python 3.9
    return values[-1] if values else default


def visible_gpus():
    """By UUID, as the driver's stand-in lists them."""
    cuda, count, identity = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
    cuda.cuInit(0), cuda.cuDeviceGetCount(ctypes.byref(count))
    return [cuda.cuDeviceGetUuid(identity, at) or f"GPU-{uuid.UUID(bytes=identity.raw)}" for at in range(count.value)]


def refusal_of_vllm(named):
    if not all(name.isdecimal() for name in named):
        return f"ValueError: invalid literal for int() with base 10: '{named[0]}'"
    tp, pp, dp = (int(flag(f"--{kind}-parallel-size", 1)) for kind in ("tensor", "pipeline", "data"))
    if named and tp * pp * dp > len(named) * int(flag("--nnodes", 1)):
        return f"ValueError: {tp * pp * dp} workers need more GPUs than the {len(named)} of each node"
    if os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING") and int(flag("--api-server-count", dp)) > 1:
        return None if "--headless" in sys.argv else "ValueError: several API servers cannot load adapters"
    path = Path(sys.argv[sys.argv.index("serve") + 1], "config.json")
    config = json.loads(path.read_text()) if path.is_file() else {}
    if flag("--dtype") == "float16" and config.get("model_type") in ("gemma2", "gemma3", "gemma3_text", "glm4"):
        return "ValueError: this model type does not support float16"
    if int(flag("--max-model-len", 0)) > config.get("max_position_embeddings", 2**63):
        return "ValueError: max_model_len is greater than the model's"
    return None


def refusal_of_llama_cpp(named):
    if joined := [argument for argument in sys.argv if argument.startswith("--") and "=" in argument]:
        return f"error: invalid argument: {joined[0]}"
    missing = set(flag("--device", "none").split(",")) - {"none", *(f"CUDA{at}" for at in range(len(named)))}
    return missing and f"error: invalid device: {min(missing)}"


def meet_the_other_parts():
    """The head is not ready until every other part has connected."""
    head = flag("--master-addr"), int(flag("--master-port"))
    if flag("--node-rank") == "0":
        with socket.create_server(("", head[1])) as server:
            for _ in range(int(flag("--nnodes")) - 1):
                server.accept()[0].close()
        return
    while True:
        with socket.socket() as attempt:
            if not attempt.connect_ex(head):
                return
        time.sleep(0.05)


print("the stand-in is starting", setting("PRINTS") and os.environ[setting("PRINTS")], flush=True)
if setting("EXITS") and setting("ONLY_WITH", sys.argv[1]) in sys.argv:
    print("out of memory, says the stand-in", file=sys.stderr)
    sys.exit(int(setting("EXITS")))
NAMED = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
if refusal := (refusal_of_vllm if "serve" in sys.argv else refusal_of_llama_cpp)(NAMED):
    sys.exit(refusal)
if setting("HOLDS"):
    held = "".join(f"{gpu} {setting('HOLDS')}\n" for gpu in visible_gpus())
    Path(os.environ["STANDIN_NVML"], "processes", str(os.getpid())).write_text(held)
if setting("IGNORES_TERM"):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
# Workers as hard to find as any: in a session of their own, with an empty environment, ignoring SIGTERM.
DEAF = ["/bin/sh", "-c", "trap '' TERM; while :; do sleep 1; done"]
WORKERS = [subprocess.Popen(DEAF, env={}, start_new_session=True).pid for _ in range(int(setting("WORKERS", "0")))]
if flag("--nnodes"):
    meet_the_other_parts()
if "--headless" in sys.argv:
    signal.pause()
ThreadingHTTPServer.request_queue_size = 1024
ThreadingHTTPServer((flag("--host"), int(flag("--port"))), Handler).serve_forever()
