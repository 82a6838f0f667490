"""Claims: machine-wide locks and flags, visible to every user and workdir, and released when their holder exits.

Each claim is a socket in Linux's abstract namespace, so it needs no privilege and no file, and anyone can list it.
Releases that run side by side read each other's claims, so the names must not change:

node:...    this user and workdir run the cluster on this node
busy:...    a replica or a job has a process, so no Slurm job may start
lent:...    but such a Slurm job may, on a node that lends some of its GPUs (slurm/guard.py)
route:...   a gateway still routes to a replica
port:N      a replica has reserved this port
card:UUID   an engine or a trainer is loading onto this GPU
bell:...    an agent listens here for changes to the records
waits:...   a command waits for this prefetch
wants:...   a download needs a relay to the controller
relay:...   a relay listens here for the node's preparers
clock:...   a process times this cluster's records by this clock
"""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path

from llmgw.agent import procs
from llmgw.agent.home import Home, short_hash
from llmgw.agent.sockets import held, take, unique
from llmgw.protocol.errors import ErrorKind, Refusal

_FIRST_PORT = 18000


@lru_cache(maxsize=2**14)
def node_key(cluster: str, node: str) -> str:
    return f"{short_hash(cluster)}:{short_hash(node)}"


def neighbours(home: Home) -> dict[str, str]:
    """By `node_key`, the users who run this cluster here from another workdir. A machine may be several nodes."""
    claims = (name.split(":") for name in held(f"node:{short_hash(home.cluster)}:"))
    return {":".join(fields[1:3]): procs.user_name(int(fields[4])) for fields in claims if fields[3] != home.identity}


def presence(home: Home, node: str) -> socket.socket | None:
    """Says that this user and workdir run the cluster's replicas on this node."""
    return take(f"node:{node_key(home.cluster, node)}:{home.identity}:{os.geteuid()}:{unique()}")


def busy() -> socket.socket | None:
    """Held for as long as a replica or a training job has a process. Slurm's guard looks for it."""
    return take(f"busy:{unique()}")


def anything_runs() -> bool:
    """A container holds no claim itself, so it is looked for too."""
    return bool(held("busy:")) or any(procs.CONTAINER_VARIABLE in procs.environment(p.pid) for p in procs.running())


def hold_route(home: Home, id: str) -> socket.socket | None:
    return take(f"route:{short_hash(home.identity, id)}:{unique()}")


def is_routed(home: Home, id: str) -> bool:
    return bool(held(f"route:{short_hash(home.identity, id)}:"))


def wait_for(home: Home, id: str) -> socket.socket | None:
    return take(f"waits:{short_hash(home.identity, id)}:{unique()}")


def is_waited_for(home: Home, id: str) -> bool:
    return bool(held(f"waits:{short_hash(home.identity, id)}:"))


def want_relay(home: Home, owner: str) -> socket.socket | None:
    claim = take(f"wants:{home.main.identity}:{owner}:{unique()}")
    notify_change(home.main)
    return claim


def relays_wanted(home: Home) -> list[str]:
    return sorted({name.split(":")[2] for name in held(f"wants:{home.identity}:")})


def relay_address(home: Home, owner: str) -> str:
    return f"\0llmgw:relay:{home.main.identity}:{owner}"


def refuse_rivals(home: Home, node: str) -> None:
    """Raises if this node of the cluster already runs on this machine under another user or workdir."""
    for name in held(f"node:{node_key(home.cluster, node)}:"):
        identity, uid = name.split(":")[3:5]
        if identity != home.identity:
            user = procs.user_name(int(uid))
            raise Refusal(
                f'cluster "{home.cluster}" already runs here as user {user}{_workdir_of(home, identity, uid)}, but '
                f"this config leads to user {procs.user_name(os.geteuid())} and {home.folder}",
                ErrorKind.RIVAL,
                "go back to that user, workdir and host name, or run `llmgw destroy` with them first",
            )


def _workdir_of(home: Home, identity: str, uid: str) -> str:
    """Reads the rival's folder from its supervisor's command line, if this user may see other users' processes."""
    for command in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError, IndexError):
            folder = os.fsdecode(command.read_bytes().partition(b"\0supervise\0")[2].partition(b"\0")[0])
            if short_hash(folder, uid) == identity:
                return f", with its records in {folder}"
    return ", from another workdir"


def free_port(usual: int | None = None) -> tuple[int, socket.socket]:
    """A port that nothing listens on, no other replica has claimed, and no outgoing connection can take."""
    low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    for port in chain(
        [usual] if usual else [],
        range(_FIRST_PORT, low),
        range(high + 1, 65536),
        range(min(low, _FIRST_PORT) - 1, 1023, -1),
    ):
        claim = take(f"port:{port}")
        if claim:
            with socket.socket() as probe, suppress(OSError):
                probe.bind(("", port))
                return port, claim
            claim.close()
    raise Refusal(f"no port is free outside the ephemeral range {low}-{high} (net.ipv4.ip_local_port_range)")


def change_listener(home: Home) -> socket.socket:
    """Receives a datagram whenever a record of this home changes."""
    listener = take(f"bell:{home.identity}:{unique()}")
    return listener or change_listener(home)


def notify_change(home: Home) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.setblocking(False)
        for name in held(f"bell:{home.identity}:"):
            with suppress(OSError):
                sender.sendto(b".", f"\0llmgw:{name}")


def lock_gpus(uuids: Iterable[str], locks: ExitStack, wait: Callable[[], None]) -> None:
    """An engine sizes itself by the VRAM that is free, so two engines must not load onto one GPU at once."""
    for uuid in sorted(uuids):
        while not (lock := take(f"card:{uuid}")):
            wait()
        locks.enter_context(lock)
