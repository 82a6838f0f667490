"""The agent as it is sent to nodes."""

import base64
import io
import json
import zipfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import llmgw
from llmgw.agent.boot import digest_of
from llmgw.protocol.downloads import RelayOffer

OLDEST_PYTHON = (3, 9)
_ROOT = Path(llmgw.__file__).parent
_PACKAGES = ("agent", "protocol")

# Short, and free of what any login shell treats specially inside single quotes. The rest comes on stdin.
BOOT_ARGUMENTS = ["-I", "-S", "-c", "import sys,json;exec(json.loads(sys.stdin.buffer.readline().decode()))"]
AGENT, TUNNEL, RELAY = "llmgw-agent", "llmgw-tunnel", "llmgw-relay"  # also the last argument, for `ps` to show


@cache
def _files() -> dict[str, bytes]:
    pynvml = find_spec("pynvml")
    assert pynvml and pynvml.origin
    paths = sorted(path for package in _PACKAGES for path in (_ROOT / package).rglob("*.py"))
    files = {f"llmgw/{path.relative_to(_ROOT)}": path.read_bytes() for path in paths}
    files["__main__.py"] = files.pop("llmgw/agent/__main__.py")
    return {**files, "llmgw/__init__.py": b"", "pynvml.py": Path(pynvml.origin).read_bytes()}


@cache
def digest() -> str:
    return digest_of(_files())


def greeting(workdir: str, cluster: str, node: str, program: str, offer: RelayOffer | None = None) -> bytes:
    """What `BOOT_ARGUMENTS` and then `agent/boot.py` read."""
    hello = {"python": OLDEST_PYTHON, "digest": digest(), "workdir": workdir, "cluster": cluster, "node": node}
    own = {"program": program, "offer": offer, "files": list(_files())}
    return f"{json.dumps(_files()['llmgw/agent/boot.py'].decode())}\n{json.dumps(hello | own)}\n".encode()


@cache
def archive() -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, data in _files().items():
            zipped.writestr(name, data)
    return base64.b64encode(buffer.getvalue()) + b"\n"
