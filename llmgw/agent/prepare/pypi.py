"""Pinned files from the Python package index, fetched without pip, which a node may lack."""

from __future__ import annotations

import os
import re
import shutil
import tarfile
import zipfile
from contextlib import closing
from html import unescape
from pathlib import Path
from urllib.parse import urljoin

from llmgw.agent import cache
from llmgw.agent.part import Part
from llmgw.agent.prepare.context import Context
from llmgw.agent.prepare.download import download
from llmgw.agent.records import Json
from llmgw.agent.web import Web, shown
from llmgw.protocol.errors import ErrorKind, Refusal


def unpacked(context: Context, project: str, file: str, sha256: str, members: list[str] | None = None) -> Path:
    """A folder with a wheel's contents, or with those of a source archive's files that begin with one of `members`."""
    entry = context.engines / cache.entry_name(project, sha256, members)

    def build() -> Json:
        context.announce(f"downloading {file}")
        archive = entry / file
        web = Web(os.environ, context.remark)
        with closing(Part(archive, None, sha256, lambda part: context.progress(part.received, part.size or 0))) as part:
            download(web, _address(context, web, project, file), {}, part)
        if members:
            _extract(archive, members, entry)
        else:
            with zipfile.ZipFile(archive) as wheel:
                wheel.extractall(entry)
        archive.unlink()
        return {"file": file}

    return context.install(entry, build)


def _address(context: Context, web: Web, project: str, file: str) -> str:
    page = f"{(os.environ.get('PIP_INDEX_URL') or context.launch['package_index']).rstrip('/')}/{project}/"
    for link in re.findall(r'href="([^"#]+)', web.get(page, {"Accept": "text/html"})[0].decode()):
        if link.endswith(file):
            return urljoin(page, unescape(link))
    raise Refusal(f"{shown(page)} does not list {file}", ErrorKind.DOWNLOAD)


def _extract(archive: Path, members: list[str], folder: Path) -> None:
    with tarfile.open(archive) as tar:
        for member in tar:
            name = member.name.partition("/")[2]
            source = tar.extractfile(member) if member.isfile() and name.startswith(tuple(members)) else None
            if source:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with (folder / name).open("wb") as target:
                    shutil.copyfileobj(source, target)
