"""How a node fetches weights and engines: by itself, from its peers, or through the controller.

The last two need a relay. That is a process on the node, on an SSH connection of its own, which the controller starts
when the node's report asks for one. It carries the node's HTTP requests to the controller, and serves weights to peers.
"""

import struct
from collections.abc import Mapping
from typing import Literal, Optional, TypedDict, TypeVar

T = TypeVar("T")

# The parts of a repo that an engine can ask for. Manifests store these names.
WEIGHTS = "weights"  # what Transformers' loaders read, or a GGUF model
PROJECTOR = "projector"  # by which a GGUF model sees and hears
MISTRAL = "mistral"  # the weights in Mistral's own format
EXAMPLES = "examples"  # of a dataset, the split to train on
NAMED_FILE = "file:"  # followed by one file's name

SECRET_PREFIX = "LLMGW_DOWNLOAD_"  # before the name of a secret that only downloads get

# A relay has an owner, which runs it: this one, or a command that waits for its trials, under a name of its own.
LEASE_HOLDER = "lease"
# The relay is an HTTP proxy. These two are the controller itself.
RELAYED_HUB = "http://hub.llmgw.invalid"
TRACKER = "http://tracker.llmgw.invalid"


class SecretSource(TypedDict, total=False):
    env: Optional[str]
    file: Optional[str]


class Downloads(TypedDict):
    """The part of a launch that no engine sees, and that no digest covers."""

    env: Mapping[str, str]
    secrets: Mapping[str, SecretSource]
    peers: bool
    by_controller: bool
    relay: str  # its owner


def with_both_cases(env: Mapping[str, T]) -> dict[str, T]:
    """Programs differ in whether they read HTTPS_PROXY or https_proxy, and in which of the two wins."""
    proxies = {name: value for name, value in env.items() if name.upper().endswith("_PROXY")}
    return {**{spelling: proxies[name] for name in proxies for spelling in (name.lower(), name.upper())}, **env}


class RelayOffer(TypedDict):
    """From the controller to a relay, which passes it on to the node's preparers. It is never stored."""

    owner: str
    password: str  # of the proxy
    credentials: Optional[str]  # a certificate and its key, with which peers prove themselves. None: it serves no peer
    weights: Optional[str]  # the path of the weights cache; None: in the workdir


class RelayGreeting(RelayOffer):
    port: int  # of the proxy, on the node's loopback


class Growing(TypedDict):
    """From a preparer to the relay: how much of a file peers may copy. None: it is no longer being fetched."""

    file: str
    prefix: Optional[int]


# How the last attempt went. "missing": the peer does not have the file. "lost": it cannot be reached, or broke off.
# "wrong": all that it sent has another digest. "alone": the node gives up on peers, and asks the hub.
Outcome = Literal["", "missing", "lost", "wrong", "alone", "done"]


class Inquiry(TypedDict):
    """From a preparer to the tracker."""

    source: str
    file: str  # its path in the weights cache, which has the commit in it and is the same on every node
    outcome: Outcome


class Referral(TypedDict, total=False):
    """The tracker's answer: the peer to copy the file from. Empty: the hub."""

    node: str
    address: str
    port: int


class PeerRequest(TypedDict):
    file: str
    start: int
    size: int


# A peer answers with blocks, each behind its length. A length of 0 says that it is still waiting for more itself.
BLOCK_HEADER = struct.Struct("!i")
MISSING, DISCARDED = -1, -2  # it does not have the file; what it has sent so far was wrong
MAX_BLOCK = 2**20
