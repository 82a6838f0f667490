"""The Hugging Face hub: which revision a name means, and which files a repo has."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin, urlsplit

from llmgw.agent.web import Denied, Web
from llmgw.protocol.downloads import RELAYED_HUB
from llmgw.protocol.errors import ErrorKind, Refusal

_MAX_METADATA_BYTES = 64 * 2**20


class HubFile(NamedTuple):
    path: str
    size: int
    digest: str


class Hub:
    """Honours HF_ENDPOINT and HF_TOKEN, as Hugging Face's own clients do."""

    def __init__(self, env: Mapping[str, str], web: Web | None = None) -> None:
        self.web = web or Web(env)
        self._read: dict[HubFile, bytes] = {}
        self.endpoint = (env.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        if not self.endpoint.startswith(("http://", "https://")):
            raise Refusal("HF_ENDPOINT must begin with https:// or http://", ErrorKind.DOWNLOAD)
        token = env.get("HF_TOKEN", "").strip()
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    def url(self, repo: str, commit: str, path: str) -> str:
        return f"{self.endpoint}/{repo}/resolve/{commit}/{quote(path)}"

    def _api(self, repo: str) -> str:
        return f"{self.endpoint}/api/{repo if is_dataset(repo) else f'models/{repo}'}"

    def denial(self, repo: str, denied: Denied) -> Refusal:
        if denied.status == 404:
            advice = "check the repo's name and the revision"
        elif self.endpoint == RELAYED_HUB:
            advice = "check the repo's name; a gated or private one needs an HF_TOKEN whose account may read it"
        elif self.headers:
            advice = "check the repo's name, and that the account of HF_TOKEN has accepted its terms"
        else:
            advice = "check the repo's name; a gated or private one needs HF_TOKEN: {env: HF_TOKEN} under download_env"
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

    def read(self, repo: str, commit: str, file: HubFile) -> bytes:
        """A small file's content."""
        if file not in self._read:
            self._read[file] = self.read_part(repo, commit, file, 0, _MAX_METADATA_BYTES)
        return self._read[file]

    def read_part(self, repo: str, commit: str, file: HubFile, start: int, length: int) -> bytes:
        span = {"Range": f"bytes={start}-{start + length - 1}"} if start or file.size > length else {}
        try:
            data, response = self.web.get(self.url(repo, commit, file.path), {**self.headers, **span}, length)
        except Denied as denied:
            raise self.denial(repo, denied) from None
        if start and response.status != 206:
            raise Refusal("the hub does not serve parts of a file", ErrorKind.DOWNLOAD)
        return data

    def check_access(self, repo: str, revision: str | None) -> None:
        """A gated repo lists its files to anybody, and refuses only their content."""
        commit = self.commit(repo, revision)
        if largest := max(self.files(repo, commit), key=lambda file: file.size, default=None):
            self.read_part(repo, commit, largest, 0, 1)

    def _ask(self, repo: str, url: str) -> tuple[Any, str | None]:
        try:
            body, response = self.web.get(url, self.headers)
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


def is_dataset(repo: str) -> bool:
    return repo.startswith("datasets/") and repo.count("/") == 2
