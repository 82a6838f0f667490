"""Apptainer. Its container is a child of whoever starts it, so it is supervised like any other engine."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from llmgw.agent import cache
from llmgw.agent.messages import PreparedCommand
from llmgw.agent.records import Json
from llmgw.agent.runtimes.base import Context, Image, Mount, Runtime
from llmgw.agent.runtimes.pull import pull
from llmgw.protocol.containers import APPTAINER, PASSWORD, Container, Pull
from llmgw.protocol.errors import Refusal


class Apptainer(Runtime):
    name = APPTAINER
    hides_other_gpus = False

    def version(self) -> str:
        return self.ask("version")

    def is_rootless(self) -> bool:
        return os.geteuid() != 0

    def fetch(self, context: Context, container: Container) -> Image:
        source = container["pull"]
        path = self._pulled(context, container["image"], source) if source else Path(container["image"]).expanduser()
        if not path.exists():
            raise Refusal(f"the image {path} is no file on this node")
        config = self._oci_config(path)
        if config is None:  # it was built for Apptainer
            return Image(str(path), ["/.singularity.d/runscript"], (), "")
        return Image(str(path), config.get("Entrypoint") or (), config.get("Cmd") or (), config.get("WorkingDir", ""))

    def _pulled(self, context: Context, image: str, source: Pull) -> Path:
        entry = context.engines / cache.image_entry_name(image, source["reference"])

        def build() -> Json:
            # The unpacked image would not fit in a /tmp that is in memory. Here it goes with the replica's records.
            staging = context.folder.path / "pull"
            staging.mkdir()
            env = {**self.env, "APPTAINER_TMPDIR": str(staging), "APPTAINER_CACHEDIR": str(staging)}
            if source["username"]:
                env |= {"APPTAINER_DOCKER_USERNAME": source["username"], "APPTAINER_DOCKER_PASSWORD": env[PASSWORD]}
            flags = ["--no-https"] * source["insecure"]
            argv = [self.name, "pull", *flags, str(entry / "image.sif"), f"docker://{source['reference']}"]
            try:
                pull(context, image, argv, env)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
            return {"image": source["reference"]}

        cache.get_or_build(entry, build, context.announce)
        return entry / "image.sif"

    def _oci_config(self, path: Path) -> Json | None:
        """A SIF file that was made from an OCI image keeps that image's config, though Apptainer obeys only a part."""
        with suppress(Refusal):
            rows = (line.split("|") for line in self.ask("sif", "list", str(path)).splitlines())
            for id in (row[0].strip() for row in rows if row[-1].strip() == "JSON.Generic"):
                found: Json = json.loads(self.ask("sif", "dump", id, str(path)))
                if found.keys() & {"Entrypoint", "Cmd", "WorkingDir", "Env"}:
                    return found
        return None

    def wrap(self, context: Context, image: Image, inside: PreparedCommand, mounts: Sequence[Mount]) -> PreparedCommand:
        container, scratch = context.launch["container"], context.folder.scratch
        flags = [
            *("--contain", "--cleanenv", "--no-eval", "--no-privs"),
            f"--home={context.account.folder(scratch / '.home')}",
            f"--workdir={context.account.folder(scratch / '.apptainer')}",  # for /tmp
            f"--pwd={scratch / container.get('within', '') if container['in_scratch'] else image.workdir or '/'}",
            *["--nv"] * bool(context.launch["cards"]),
            *(f"--mount={mount}" for mount in mounts),
            *container["args"],
        ]
        env = {f"APPTAINERENV_{name}": value for name, value in inside["env"].items()}
        return {**inside, "argv": [self.name, "exec", *flags, image.name, *inside["argv"]], "env": env}

    def problems(self, gpus: Sequence[str]) -> Iterator[tuple[str, str]]:
        ldconfig = shutil.which("ldconfig", path=f"/sbin:/usr/sbin:{self.env.get('PATH', '')}")
        known = subprocess.run([ldconfig, "-p"], capture_output=True, check=False).stdout if ldconfig else b""
        if gpus and b"libcuda.so" not in known:
            fix = "install the driver's libcuda.so.1, and run `ldconfig` as root"
            yield "it cannot give a container a GPU, since ldconfig does not list libcuda", fix
