"""Docker and Podman, whose commands are nearly the same. Their containers are no children of whoever starts them."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import tempfile
import threading
from abc import abstractmethod
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from llmgw.agent import hardware, procs
from llmgw.agent.messages import PreparedCommand
from llmgw.agent.runtimes.base import Context, Image, Mount, Runtime
from llmgw.agent.runtimes.detect import docker_socket
from llmgw.agent.runtimes.pull import pull
from llmgw.protocol.containers import DOCKER, PASSWORD, PODMAN, Container, Pull
from llmgw.protocol.errors import Refusal
from llmgw.protocol.launch import StoredLaunch

_CDI_FOLDERS = ("/etc/cdi", "/var/run/cdi")
_TOOLKIT = "install the NVIDIA Container Toolkit"
_HUB_LOGIN = "https://index.docker.io/v1/"  # the key under which both look for Docker Hub's login


def container_name(mark: str) -> str:
    """It ends in random digits, so it is never the name of anybody else's container."""
    _, id, digits = mark.split(":")
    return f"llmgw-{id}-{digits[:12]}"


def _label(mark: str) -> str:
    """The same for all containers of one cluster, user and workdir."""
    return f"llmgw.home={mark.partition(':')[0]}"


class Oci(Runtime):
    @abstractmethod
    def _gpu_flags(self, uuids: Sequence[str]) -> list[str]: ...

    @abstractmethod
    def _pull_arguments(self, source: Pull, config: Path | None) -> list[str]:
        """`config` is a file with the login."""

    def fetch(self, context: Context, container: Container) -> Image:
        source = container["pull"]
        for name in filter(None, (source and source["reference"], container["image"])):
            with suppress(Refusal):
                return self._inspect(name)
        self.version()  # says so if the runtime itself is at fault
        if not source:
            raise Refusal(f"this node does not have the image {container['image']}, and it is in no registry")
        with tempfile.TemporaryDirectory(dir=context.folder.path) as folder:
            config = None
            if source["username"]:
                login = b64encode(f"{source['username']}:{self.env[PASSWORD]}".encode()).decode()
                host = _HUB_LOGIN if source["registry"] == "docker.io" else source["registry"]
                config = Path(folder, "config.json")
                config.write_text(json.dumps({"auths": {host: {"auth": login}}}))
            pull(context, container["image"], [self.name, *self._pull_arguments(source, config)], self.env)
        return self._inspect(source["reference"])

    def _inspect(self, name: str) -> Image:
        found = json.loads(self.ask("image", "inspect", name))[0]
        config = found.get("Config") or {}
        return Image(found["Id"], config.get("Entrypoint") or (), config.get("Cmd") or (), config.get("WorkingDir", ""))

    def wrap(self, context: Context, image: Image, inside: PreparedCommand, mounts: Sequence[Mount]) -> PreparedCommand:
        launch, container = context.launch, context.launch["container"]
        user = "0:0" if self.is_rootless() else context.account.ids  # root in a rootless container is this user
        # An image for CUDA asks for every GPU in this variable, which a runtime with NVIDIA's hook would obey.
        env = {"NVIDIA_VISIBLE_DEVICES": self._visible_devices(launch["cards"]), **inside["env"]}
        if user != "0:0":  # the image does not know this user
            env = {"HOME": str(context.folder.scratch), "USER": context.account.name, **env}
        # A variable that is only named takes its value from the runtime's own environment, and so from no command line.
        stated = {name for name, value in env.items() if value.startswith(("/", "~"))} - launch["secrets"].keys()
        stated.add(procs.MARK_VARIABLE)
        flags = [
            # No --rm: older Docker daemons kill such containers as they restart, even with live-restore.
            *("--pull=never", "--sig-proxy=false", "--no-healthcheck", "--log-driver=none"),
            *(f"--name={container_name(launch['mark'])}", f"--label={_label(launch['mark'])}"),
            *(f"--user={user}", "--security-opt=label=disable", "--pids-limit=-1"),
            f"--shm-size={hardware.machine()['memory_mib'] // 2}m",
            self._network_flag(launch),
            *(self._gpu_flags(launch["cards"]) if launch["cards"] else ()),
            *(f"--mount={mount}" for mount in mounts),
            *(f"--env={name}={value}" if name in stated else f"--env={name}" for name, value in env.items()),
            *([f"--workdir={context.folder.scratch / container.get('within', '')}"] if container["in_scratch"] else ()),
            *container["args"],
        ]
        argv = [self.name, "run", *flags, "--entrypoint=", image.name, *inside["argv"]]
        return {**inside, "argv": argv, "env": {name: env[name] for name in env.keys() - stated}}

    def _visible_devices(self, uuids: Sequence[str]) -> str:
        return "void"

    def publishes(self, container: Container) -> bool:
        return container["port"] is not None

    def _network_flag(self, launch: StoredLaunch) -> str:
        container, port = launch["container"], launch["ports"].get("http")
        if not self.publishes(container) or ("output" in launch and len(launch["replica"]["nodes"]) == 1):
            return "--network=host"
        if launch.get("address") or not port:
            raise Refusal("what spans nodes needs the node's own network, which this container does not have")
        return f"--publish={'0.0.0.0' if launch.get('key') else '127.0.0.1'}:{port}:{container['port'] or port}"

    def first_process(self, mark: str) -> procs.Process | None:
        """None until the container runs. The pid is checked, since the runtime may be in another namespace."""
        with suppress(Refusal):
            id, pid = self.ask("container", "inspect", "--format={{.Id}} {{.State.Pid}}", container_name(mark)).split()
            if procs.mark_of(int(pid)) == mark or id in procs.cgroups(int(pid)):
                return procs.find(int(pid))
        return None

    def attach_command(self, mark: str) -> list[str]:
        return [self.name, "attach", "--no-stdin", "--sig-proxy=false", container_name(mark)]

    def signal(self, mark: str, name: str) -> None:
        with suppress(Refusal):
            self.ask("kill", f"--signal={name}", container_name(mark))

    def remove(self, mark: str) -> None:
        """Ends the container if it runs, and deletes it. It also deletes any that ended while the daemon was down."""
        with suppress(Refusal):
            self.ask("rm", "--force", "--volumes", container_name(mark))
        with suppress(Refusal):
            ended = "--filter=status=exited", f"--filter=label={_label(mark)}"
            if ids := self.ask("ps", "--all", "--quiet", *ended).split():
                self.ask("rm", "--volumes", *ids)

    def remove_later(self, mark: str) -> None:
        """For an agent, which must not wait for a daemon that may hang."""
        argv, nowhere = [self.name, "rm", "--force", "--volumes", container_name(mark)], subprocess.DEVNULL
        with suppress(OSError):
            child = subprocess.Popen(
                argv, env=self.env, stdin=nowhere, stdout=nowhere, stderr=nowhere, start_new_session=True
            )
            threading.Thread(target=child.wait, daemon=True).start()

    def problems(self, gpus: Sequence[str]) -> Iterator[tuple[str, str]]:
        user = procs.user_name(os.geteuid())
        has_logind = os.path.isdir("/run/systemd/users")
        if self.is_rootless() and has_logind and not os.path.exists(f"/var/lib/systemd/linger/{user}"):
            yield "its containers would end with the user's last login", f"run `loginctl enable-linger {user}` there"


class Docker(Oci):
    name = DOCKER

    def __init__(self, env: Mapping[str, str]) -> None:
        socket = docker_socket(env)
        super().__init__({**env, "DOCKER_HOST": f"unix://{socket}"} if socket else env)

    def version(self) -> str:
        return self.ask("version", "--format={{.Server.Version}}")

    @cached_property
    def _security(self) -> str:
        return self.ask("info", "--format={{json .SecurityOptions}}")

    def is_rootless(self) -> bool:
        return "name=rootless" in self._security

    def publishes(self, container: Container) -> bool:
        """The "host" network of a rootless daemon is a namespace of its own."""
        return super().publishes(container) or self.is_rootless()

    def wrap(self, context: Context, image: Image, inside: PreparedCommand, mounts: Sequence[Mount]) -> PreparedCommand:
        command = super().wrap(context, image, inside, mounts)
        if "name=userns" not in self._security:
            return command
        program, verb, *rest = command["argv"]  # the daemon would map the user to another, who cannot read the weights
        return {**command, "argv": [program, verb, "--userns=host", *rest]}

    def _visible_devices(self, uuids: Sequence[str]) -> str:
        return ",".join(uuids) or "void"

    def _gpu_flags(self, uuids: Sequence[str]) -> list[str]:
        return [f'--gpus="device={",".join(uuids)}"']  # the value is CSV, hence the quotes

    def _pull_arguments(self, source: Pull, config: Path | None) -> list[str]:
        return [*([f"--config={config.parent}"] if config else ()), "pull", source["reference"]]

    def problems(self, gpus: Sequence[str]) -> Iterator[tuple[str, str]]:
        yield from super().problems(gpus)
        if gpus and not any(map(shutil.which, ("nvidia-container-runtime-hook", "nvidia-cdi-hook"))):
            yield "it cannot give a container a GPU", f"{_TOOLKIT}, and restart docker"


class Podman(Oci):
    name = PODMAN

    def version(self) -> str:
        return self.ask("info", "--format={{.Version.Version}}")

    def is_rootless(self) -> bool:
        return os.geteuid() != 0

    def _gpu_flags(self, uuids: Sequence[str]) -> list[str]:
        return [f"--device=nvidia.com/gpu={uuid}" for uuid in uuids]

    def _pull_arguments(self, source: Pull, config: Path | None) -> list[str]:
        flags = [f"--authfile={config}"] if config else []
        return ["pull", *flags, *["--tls-verify=false"] * source["insecure"], source["reference"]]

    def problems(self, gpus: Sequence[str]) -> Iterator[tuple[str, str]]:
        yield from super().problems(gpus)
        if gpus and [int(number) for number in re.findall(r"\d+", self.version())[:2]] < [4, 1]:
            yield "it is too old to give a container a GPU", "upgrade it to 4.1 or later"
        specs = [path.read_text(errors="replace") for folder in _CDI_FOLDERS for path in Path(folder).glob("*.*")]
        if unknown := [uuid for uuid in gpus if not any(uuid in spec for spec in specs)]:
            fix = f"{_TOOLKIT}, and run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml` as root"
            yield f"no CDI specification names {unknown[0]}", fix
