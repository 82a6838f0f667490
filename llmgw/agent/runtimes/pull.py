"""Runs a runtime's pull, and reports its progress. No runtime shows a count of bytes unless it has a terminal."""

from __future__ import annotations

import os
import re
import subprocess
import termios
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fcntl import ioctl
from struct import pack

from llmgw.agent.runtimes.base import Context
from llmgw.protocol.errors import ErrorKind, Refusal

_CURSOR = re.compile(r"\x1b\[[0-9;?]*[A-Za-ln-z]|[\r\n]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LAYER = re.compile(r"(?:Copying \w+ (?:sha256:)?)?([0-9a-f]{10})[0-9a-f]*:? ")
_SIZES = re.compile(r"([\d.]+) ?([kKMG]?i?)[Bb] ?/ ?([\d.]+) ?([kKMG]?i?)[Bb]")
_BAR = re.compile(r"\[[=>-]{10}")
_DONE = re.compile(r"\b(done|complete)\b")
_UNITS = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}


class Layers:
    """How far each layer has come, by the progress bars."""

    def __init__(self) -> None:
        self._sizes: dict[str, tuple[float, float]] = {}

    def read(self, line: str) -> bool:
        """Says whether the line is a progress bar."""
        named, sizes = _LAYER.match(line), _SIZES.search(line)
        if not (layer := named[1] if named else sizes and sizes[3]):  # Apptainer's bars differ only in their size
            return bool(_BAR.search(line))
        done, total = self._sizes.get(layer, (0, 0))
        if sizes:  # Docker counts a layer a second time as it unpacks it
            done = max(done, float(sizes[1]) * _UNITS.get(sizes[2], 1))
            total = float(sizes[3]) * _UNITS.get(sizes[4], 1)
        self._sizes[layer] = total if _DONE.search(line) else done, total
        return True

    @property
    def progress(self) -> tuple[int, int]:
        done, total = (round(sum(sizes[at] for sizes in self._sizes.values())) for at in (0, 1))
        return min(done, total), total


def pull(context: Context, image: str, argv: Sequence[str], env: Mapping[str, str]) -> None:
    context.announce(f"pulling {image.partition('@')[0]}")
    usual = dict(os.environ)
    context.fetch(lambda _: _pull(context, image, argv, {**env, **dict(os.environ.items() - usual.items())}))


def _pull(context: Context, image: str, argv: Sequence[str], env: Mapping[str, str]) -> None:
    ours, theirs = os.openpty()
    ioctl(theirs, termios.TIOCSWINSZ, pack("4H", 200, 200, 0, 0))
    layers, last = Layers(), ""
    with subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs) as child:
        os.close(theirs)
        for line in _lines(ours):
            if not layers.read(line):
                print(last := line, flush=True)
            elif layers.progress[1]:
                context.progress(*layers.progress)
    os.close(ours)
    if child.returncode:
        raise Refusal(f"pulling {image} failed: {last[:600]}", ErrorKind.DOWNLOAD)


def _lines(terminal: int) -> Iterator[str]:
    pending = ""
    with suppress(OSError):  # which is how a terminal ends
        while data := os.read(terminal, 2**16):
            *lines, pending = _CURSOR.split(_COLOUR.sub("", pending + data.decode(errors="replace")))
            yield from filter(None, map(str.strip, lines))
    yield from filter(None, [pending.strip()])
