"""Pins the downloads of Slurm's container tools, for which llmgw ships no digests."""

import hashlib
from collections.abc import Callable, Iterator, Mapping

from llmgw.agent.web import Denied, Web, shown
from llmgw.model.errors import LlmgwError
from llmgw.model.slurm import Containers
from llmgw.protocol.errors import Refusal
from llmgw.protocol.slurm import ARCHITECTURES, enroot_urls, pyxis_url

Pins = Mapping[str, Mapping[str, str]]


def pin_tools(tools: Containers, old: Pins, web: Web, report: Callable[[str], None]) -> Pins:
    """A tool whose digests the config lists needs no pin."""
    enroot, pyxis = tools.enroot, tools.pyxis
    machines = [(arch, rpm) for arch in ARCHITECTURES for rpm in (False, True)]
    packages = [url for arch, rpm in machines for url in enroot_urls(enroot.url, enroot.version, arch, rpm=rpm)]
    pins = {}
    for name, release, urls in ("enroot", enroot, packages), ("pyxis", pyxis, [pyxis_url(pyxis.url, pyxis.version)]):
        if release.sha256:
            continue
        title = f"{name} {release.version}"
        try:
            pins[title] = old.get(title) or dict(_digests(urls, web))
        except Refusal as refusal:
            raise LlmgwError(f"{title}: {refusal}") from None
        if not pins[title]:
            raise LlmgwError(f"{title}: there is no {shown(urls[0])}; check slurm.{name}.version and slurm.{name}.url")
        if title not in old:
            report(f"{title} is pinned as it was downloaded now")
    return pins


def _digests(urls: list[str], web: Web) -> Iterator[tuple[str, str]]:
    """A mirror may have the packages of only some kinds of machine."""
    for url in urls:
        try:
            yield url.rpartition("/")[2], hashlib.sha256(web.get(url, {})[0]).hexdigest()
        except Denied as denied:
            if denied.status != 404:
                raise
