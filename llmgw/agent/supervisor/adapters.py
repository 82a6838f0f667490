"""Brings a running engine's adapters in line with the agent's latest request."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from typing import Any, Callable

from llmgw.agent import probe
from llmgw.agent.folder import Folder
from llmgw.agent.formats import LoadRequest, Status
from llmgw.protocol.errors import ErrorKind, Refusal

LOAD_TIMEOUT = 300.0
ROUTES_LAG = 2.0  # seconds for gateways to learn of a new version, before the old version is unloaded


def rank_of(folder: Path) -> int:
    try:
        settings = json.loads((folder / "adapter_config.json").read_bytes())
        return int(max([settings["r"], *(settings.get("rank_pattern") or {}).values()]))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise Refusal(
            f"{folder.resolve()} is not a LoRA adapter in peft's format: it lacks a valid adapter_config.json"
        ) from None


class Loader:
    def __init__(
        self, port: int, auth: dict[str, str], folder: Folder, status: Status, update_status: Callable[..., None]
    ) -> None:
        """`port` is 0 for a replica's second or later part, which needs only the adapters' files."""
        self._port, self._auth, self._scratch, self._update_status = port, auth, folder.scratch, update_status
        self._clock = folder.home.clock
        self._loaded = dict(status.get("loaded", {}))
        self._ranks = dict(status.get("ranks", {}))
        self._limit = status.get("lora_rank", 0)

    def sync(
        self,
        request: LoadRequest,
        fetch: Callable[[str], object],
        failed_check: Callable[[str, str], str | None],
        pause: Callable[[float], object],
    ) -> None:
        """If an adapter cannot be loaded or fails a check, the engine goes on with that adapter's earlier version.

        `failed_check` takes an adapter's name and id, and says what it has failed.
        """
        wanted, refused = request["adapters"] or {}, None
        to_unload = [self._loaded.pop(name) for name in list(self._loaded) if name not in wanted]
        for name, adapter in wanted.items():
            if name in self._loaded and self._loaded[name]["id"] == adapter["id"]:
                continue
            try:
                fetch(name)
                self._ranks[adapter["id"]] = rank_of(self._scratch / adapter["id"])
                # If its rank is too high, the next plan starts a replica with a higher limit.
                if self._ranks[adapter["id"]] <= self._limit:
                    self._call(adapter["load"], "already been loaded")
                    if failure := failed_check(name, adapter["id"]):
                        to_unload.append({"id": adapter["id"], "unload": adapter["unload"]})
                        raise Refusal(failure)
                    to_unload += [self._loaded[name]] if name in self._loaded else []
                    self._loaded[name] = {"id": adapter["id"], "unload": adapter["unload"]}
            except Refusal as refusal:
                if refusal.kind is ErrorKind.NODE:
                    raise
                refused = {
                    "digest": adapter["id"],
                    "at": self._clock.now(),
                    "message": f"the adapter {name}: {refusal}",
                }
        ids = {name: adapter["id"] for name, adapter in self._loaded.items()}
        self._update_status(
            adapters=ids, loaded=self._loaded, ranks=self._ranks, refused=refused, followed=request["number"]
        )
        ends = time.monotonic() + ROUTES_LAG
        while to_unload and time.monotonic() < ends:
            pause(ROUTES_LAG)
        for old in to_unload:
            try:
                self._call(old["unload"], "cannot be found")
            except Refusal as refusal:
                self._update_status(message=str(refusal))

    def _call(self, request: Sequence[Any], harmless_error: str) -> None:
        path, body = request
        if not self._port:
            return
        try:
            sent = json.dumps(body).encode(), {"Content-Type": "application/json", **self._auth}
            with probe.request(self._port, path, LOAD_TIMEOUT, "POST", *sent) as response:
                body_text = response.read(2000).decode(errors="replace")
        except (OSError, HTTPException) as error:
            raise Refusal(f"{path} does not answer ({error})") from None
        if response.status != 200 and harmless_error not in body_text:
            raise Refusal(f"{path} answers {response.status}: {body_text[:400]}")
