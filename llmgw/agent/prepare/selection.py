"""Which of a repo's files make up the weights: by the repo's own metadata, and by what the engines' loaders read."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from posixpath import basename, dirname, normpath
from typing import Any, Callable, NamedTuple

from llmgw.agent.prepare.hub import HubFile, is_dataset
from llmgw.protocol.datasets import example_files
from llmgw.protocol.downloads import EXAMPLES, MISTRAL, NAMED_FILE, PROJECTOR, WEIGHTS
from llmgw.protocol.errors import Refusal

_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
_SHARD_NUMBER = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")
_QUANTIZATION = re.compile(r"(?i)[-_.](ud-|i1-)?([it]?q\d\w*|b?fp?(16|32)|mxfp4\w*)(?=[-.])")
_SMALL = re.compile(r"\.(json|txt|model|jinja|tiktoken|py|spm|codes|ya?ml|vocab|model\.v\d\w*)$")
_UNREAD_FOLDERS = re.compile(r"(original|onnx|openvino|metal|runs|coreml|(last-)?checkpoint[^/]*)/")
_INDEXES = ("model.safetensors.index.json", "diffusion_pytorch_model.safetensors.index.json")
# Some repos hold the same tensors several times: in another format, or at another precision. The first match counts.
_TENSORS = (
    r"(diffusion_pytorch_)?model(-\d+-of-\d+)?\.safetensors",
    r"model.*\.safetensors",
    r".*\.safetensors",
    r"(diffusion_)?pytorch_model(-\d+-of-\d+)?\.bin",
    r"pytorch_model.*\.bin|adapter_model\.bin",
)
_NO_HEAD = re.compile(r"model[.-]|consolidated|pytorch_model|optimizer|scheduler|scaler|rng_state")
_MAX_FOLDERS = 20  # whose configs are read

Read = Callable[[HubFile], bytes]


class Choice(NamedTuple):
    files: list[HubFile]
    path: str  # to give an engine: a file, a folder, or "" for the whole repo


def choose(files: Sequence[HubFile], repo: str, file: str | None, read: Read, parts: Iterable[str]) -> Choice:
    """`file` is what the source names in the repo, and `parts` are what the engine wants of that."""
    top = _Folder(files, file if file and not file.startswith(":") else "", read)
    chosen: list[HubFile] = []
    path = top.path
    for part in sorted(parts, key=PROJECTOR.__eq__):
        if part == PROJECTOR:
            chosen += _projector(files, path) if path.endswith(".gguf") else []
        else:
            found, path = _weights(files, repo, file, top, part)
            chosen += found
    return Choice(list(dict.fromkeys(chosen)), path)


def _weights(files: Sequence[HubFile], repo: str, file: str | None, top: _Folder, part: str) -> Choice:
    if file and file.startswith(":"):
        return _quantization(files, repo, file[1:])
    if file and any(item.path == file for item in files):
        return _with_shards(files, file)
    if part == EXAMPLES:
        return Choice(
            [top.files[name] for name in example_files(top.files, f"{repo}/{top.path}".rstrip("/"))], top.path
        )
    if is_dataset(repo) and top.files:
        return Choice(list(top.files.values()), top.path)
    if part.startswith(NAMED_FILE):
        if (name := part[len(NAMED_FILE) :]) in top.files:
            return Choice([top.files[name]], top.path)
        raise Refusal(f"{repo} has no file named {name}; it has: {_listed(top.files.values())}")
    assert part in (WEIGHTS, MISTRAL)
    if tensors := (top.matching(r"consolidated.*\.(safetensors|pth?)") if part == MISTRAL else []) or top.tensors():
        return Choice([*tensors, *top.small()], top.path)
    models = _models(top.files.values())
    if only := _only_model(models):
        return only
    problem = f'has no weights at "{file}"' if file else "has no weights at its top"
    problem = "has several GGUF files" if models else problem
    raise Refusal(f"{repo} {problem}; name one as hf://{repo}/FILE: {_listed(models or files)}")


def _listed(files: Iterable[HubFile]) -> str:
    names = [item.path for item in files if item.path.endswith((".gguf", ".safetensors", ".ckpt"))]
    return ", ".join(names[:12]) or "none"


class _Folder:
    def __init__(self, files: Sequence[HubFile], path: str, read: Read) -> None:
        self.path, self._all, self._read = path, files, read
        self._prefix = f"{path}/" if path else ""
        self.files = {item.path[len(self._prefix) :]: item for item in files if item.path.startswith(self._prefix)}

    def matching(self, pattern: str) -> list[HubFile]:
        return [item for name, item in self.files.items() if "/" not in name and re.fullmatch(pattern, name)]

    def small(self) -> list[HubFile]:
        """Configs, tokenizers and code. An index of files that are not there would make a loader find no tensors."""
        names = [name for name in self.files if _SMALL.search(name) and not _UNREAD_FOLDERS.match(name)]
        return [self.files[name] for name in names if name not in _INDEXES or self._indexed(name)]

    def tensors(self) -> list[HubFile]:
        own = self._own_tensors()
        if not own and "model_index.json" not in self.files:
            own = self.matching(r".*\.pt") if "config.json" in self.files else []
        components = (_Folder(self._all, self._prefix + name, self._read) for name in self._components())
        return own + [item for folder in components for item in folder._own_tensors()]

    def _own_tensors(self) -> list[HubFile]:
        main = next(filter(None, map(self._indexed, _INDEXES)), None)
        groups = list(filter(None, map(self.matching, _TENSORS)))
        least = max((item.size for item in self.matching(_TENSORS[-1])), default=0) / 10  # or it is only a head
        main = main or next((group for group in groups if sum(item.size for item in group) >= least), [])
        # Small files beside them are heads or projectors that the model's own code loads. A large one is a copy.
        beside = self.matching(r".*\.(safetensors|pt)") if main else []
        limit = sum(item.size for item in main) / 4
        return main + [item for item in beside if item.size < limit and not _NO_HEAD.match(basename(item.path))]

    def _indexed(self, index: str) -> list[HubFile]:
        """Empty unless every file that the index names is there. Converted models often keep a stale index."""
        weight_map = self._json(index, dict).get("weight_map")
        names = {normpath(str(name)) for name in weight_map.values()} if isinstance(weight_map, dict) else set()
        return [self.files[name] for name in sorted(names)] if names <= self.files.keys() else []

    def _components(self) -> list[str]:
        """The folders with further parts of the model, as opposed to copies of it."""
        named = [module.get("path") for module in self._json("modules.json", list) if isinstance(module, dict)]
        named += self._json("model_index.json", dict)
        adapters = (name for name in self.files if re.fullmatch(r"[^/]+/adapter_config\.json", name))
        named += [dirname(name) for name in adapters if not _UNREAD_FOLDERS.match(name)]
        configured = [dirname(name) for name in self.files if re.fullmatch(r"[^/]+/config\.json", name)]
        others = [name for name in configured if name not in named and not _UNREAD_FOLDERS.match(f"{name}/")]
        if others and (kind := self._model_type("")):
            named += [name for name in others[:_MAX_FOLDERS] if self._model_type(f"{name}/") not in (kind, None)]
        return [name for name in named if name and isinstance(name, str)]

    def _model_type(self, prefix: str) -> object:
        return self._json(f"{prefix}config.json", dict).get("model_type")

    def _json(self, name: str, kind: type) -> Any:
        """Empty if the file is missing or malformed. The engine says what is wrong with it."""
        try:
            data = json.loads(self._read(self.files[name])) if name in self.files else None
        except (ValueError, RecursionError):
            data = None
        return data if isinstance(data, kind) else kind()


def is_projector(name: str) -> bool:
    return name.endswith(".gguf") and "mmproj" in basename(name).lower()


def _models(files: Iterable[HubFile]) -> list[HubFile]:
    ggufs = (item for item in files if item.path.endswith(".gguf") and not is_projector(item.path))
    return [item for item in ggufs if not re.search(r"(^|[./_])imatrix(_\w+)?\.gguf$|(^|/)mtp-[^/]*$", item.path)]


def is_shard(path: str) -> bool:
    return bool(_SHARD_NUMBER.search(path))


def are_one_gguf(path: str, other: str) -> bool:
    """Whether they are the same file, or shards of the same one."""
    return _SHARD_NUMBER.sub("", path) == _SHARD_NUMBER.sub("", other)


def _with_shards(files: Sequence[HubFile], path: str) -> Choice:
    shards = [item for item in files if are_one_gguf(item.path, path)]
    return Choice(shards, shards[0].path)


def _only_model(files: Sequence[HubFile]) -> Choice | None:
    """A model may be there both whole and split."""
    is_one = len({_SHARD.sub("", item.path) for item in files}) == 1
    return _with_shards(files, min((item.path for item in files), key=len)) if is_one else None


def _quantization(files: Sequence[HubFile], repo: str, tag: str) -> Choice:
    """As llama.cpp's `-hf repo:TAG`. A file is not Q4_K_M for being Unsloth's UD-Q4_K_M, unless there is no other."""
    models = _models(files)
    for before in r"(?<!ud)[-_./]", "[-_./]":
        found = [item for item in models if re.search(rf"(?i)(^|{before}){re.escape(tag)}[-./]", item.path)]
        if only := _only_model(found):
            return only
    problem = f"several GGUF files that are {tag}" if found else f"no GGUF file that is {tag}"
    raise Refusal(f"{repo} has {problem}; name one as hf://{repo}/FILE: {_listed(found or models)}")


def _projector(files: Sequence[HubFile], model: str) -> list[HubFile]:
    name = projector_for(model, [item.path for item in files], [item.path for item in _models(files)])
    return [item for item in files if item.path == name]


def projector_for(model: str, names: Iterable[str], models: Sequence[str] = ()) -> str | None:
    """The file by which a GGUF model sees and hears. One that bears the name of another of the `models` is not it."""

    def stem(name: str) -> str:
        bare = _QUANTIZATION.sub("", _SHARD.sub("", basename(name)))
        return re.sub(r"[-_.]?mmproj|\.gguf$", "", bare.lower()).strip("-_.")

    def bears(name: str, of: str) -> bool:
        return stem(name) not in ("", "model") and stem(of).startswith(stem(name))

    def rank(name: str) -> tuple[object, ...]:
        precision = next((at for at, kind in enumerate(("f16", "bf16", "f32")) if kind in _words(name)), 3)
        return -len(stem(name)) * bears(name, model), -len(dirname(name)), precision, name

    near = [name for name in names if is_projector(name) and _is_within(model, dirname(name))]
    own = (name for name in near if bears(name, model) or not any(bears(name, other) for other in models))
    return min(own, key=rank, default=None)


def _words(name: str) -> list[str]:
    return re.split(r"[-_./]", name.lower())


def _is_within(path: str, folder: str) -> bool:
    return not folder or path.startswith(f"{folder}/")
