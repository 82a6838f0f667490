"""How a launch names its container. It is a part of the launch, so its keys are a released format."""

from collections.abc import Mapping, Sequence
from typing import Optional, TypedDict

from llmgw.protocol.check import NotRequired

DOCKER, PODMAN, APPTAINER = RUNTIMES = "docker", "podman", "apptainer"  # the preferred one first
PASSWORD = "LLMGW_REGISTRY_PASSWORD"  # the registry's, among the launch's secrets. The container never gets it
LOCATING_VARIABLES = ("PATH", "DOCKER_HOST")  # those of a node's `env` that decide which runtimes it has


class Pull(TypedDict):
    registry: str
    reference: str  # in full
    username: Optional[str]
    insecure: bool


class Container(TypedDict):
    runtime: str
    image: str  # as the config has it
    pull: Optional[Pull]  # None: the node must have it
    entrypoint: bool  # the command is only arguments, for the image's entrypoint
    in_scratch: bool  # it runs in the replica's folder, and not in the image's working directory
    within: NotRequired[str]  # a folder in that, which it runs in instead
    port: Optional[int]  # on which the image always listens
    env: Mapping[str, str]  # it gets these instead of the launch's
    args: Sequence[str]  # further flags for the runtime
