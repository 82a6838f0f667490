"""The Hugging Face hub: which revision a name means, and which of its files make up the weights."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin, urlsplit

from llmgw.agent.prepare.download import Denied, get
from llmgw.protocol.errors import ErrorKind, Refusal

_SHARD = re.compile(r"-\d{5}-of-(?=\d{5}\.gguf$)")
_SMALL = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")
_OTHER_RUNTIMES = ("original/", "onnx/", "openvino/", "metal/", "runs/", "coreml/")


class HubFile(NamedTuple):
    path: str
    size: int
    digest: str


class Hub:
    """Honours HF_ENDPOINT and HF_TOKEN, as Hugging Face's own clients do."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._endpoint = (env.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        token = env.get("HF_TOKEN", "").strip()
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    def url(self, repo: str, commit: str, path: str) -> str:
        return f"{self._endpoint}/{repo}/resolve/{commit}/{quote(path)}"

    def _api(self, repo: str) -> str:
        return f"{self._endpoint}/api/{repo if _is_dataset(repo) else f'models/{repo}'}"

    def denial(self, repo: str, denied: Denied) -> Refusal:
        if denied.status == 404:
            advice = "check the repo's name and the revision"
        elif self.headers:
            advice = "check the repo's name, and that the account of HF_TOKEN has accepted its terms"
        else:
            advice = "check the repo's name; a gated or private one needs HF_TOKEN: {env: HF_TOKEN} under env"
        return Refusal(f"the hub answers {denied.status} for {repo}", ErrorKind.DOWNLOAD, advice)

    def commit(self, repo: str, revision: str | None) -> str:
        if revision and re.fullmatch(r"[0-9a-f]{40}", revision):
            return revision
        commit = str(self._ask(repo, f"{self._api(repo)}/revision/{quote(revision or 'main', '')}")[0]["sha"])
        if not re.fullmatch(r"[0-9a-f]{40}", commit):
            raise Refusal(f"the hub gives no commit for {repo}", ErrorKind.DOWNLOAD)
        return commit

    def files(self, repo: str, commit: str) -> list[HubFile]:
        found: list[HubFile] = []
        url: str | None = f"{self._api(repo)}/tree/{commit}?recursive=true"
        while url:
            page, url = self._ask(repo, url)
            found += [
                HubFile(item["path"], item["size"], (item.get("lfs") or item)["oid"])
                for item in page
                if item["type"] == "file" and not any(part[:1] in ("", ".") for part in item["path"].split("/"))
            ]
        return sorted(found)

    def _ask(self, repo: str, url: str) -> tuple[Any, str | None]:
        try:
            body, response = get(url, self.headers)
            answer = json.loads(body)
        except Denied as denied:
            raise self.denial(repo, denied) from None
        except ValueError:
            raise Refusal(
                f"the hub's answer for {repo} is not JSON; is a proxy in the way?", ErrorKind.DOWNLOAD
            ) from None
        following = re.search(r'<([^>]+)>; *rel="next"', response.headers.get("Link", ""))
        # A mirror may pass on the hub's own link; only its query is taken, so the token goes nowhere else.
        return answer, urljoin(url, "?" + urlsplit(following[1]).query) if following else None


def _is_dataset(repo: str) -> bool:
    return repo.startswith("datasets/") and repo.count("/") == 2


def choose(files: list[HubFile], repo: str, file: str | None) -> tuple[list[HubFile], str]:
    """The files to download, and the path among them to give an engine: a file, a folder, or "" for the whole."""
    if file and any(item.path == file for item in files):
        shards = [item for item in files if _SHARD.sub("", item.path) == _SHARD.sub("", file)]
        return shards, shards[0].path
    prefix = f"{file}/" if file else ""
    inside = {item.path[len(prefix) :]: item for item in files if item.path.startswith(prefix)}
    small = [item for name, item in inside.items() if name.endswith(_SMALL) and not name.startswith(_OTHER_RUNTIMES)]
    if _is_dataset(repo) and inside:
        return list(inside.values()), file or ""
    # Some repos hold the same tensors twice, under the usual name and another.
    for pattern in (r"model[^/]*\.safetensors", r"[^/]*\.safetensors", r"pytorch_model[^/]*\.bin"):
        tensors = [item for name, item in inside.items() if re.fullmatch(pattern, name)]
        if tensors:
            return tensors + small, file or ""
    ggufs = [item for name, item in inside.items() if name.endswith(".gguf") and "mmproj" not in name]
    if len({_SHARD.sub("", item.path) for item in ggufs}) == 1:
        return ggufs, ggufs[0].path
    choices = [item.path for item in ggufs or files if item.path.endswith((".gguf", ".safetensors"))]
    problem = (
        "has several GGUF files" if ggufs else f'has no weights at "{file}"' if file else "has no weights at its top"
    )
    raise Refusal(f"{repo} {problem}; name one as hf://{repo}/FILE: {', '.join(choices[:12]) or 'it has none'}")
