"""GPUs for an agent to find: the real pynvml, on a stand-in for the driver's libraries."""

import shlex
import subprocess

from tests.support.tools import PYTHON, STANDINS, program


def build_library(folder):
    for name in "libnvidia-ml.so.1", "libcuda.so.1":
        subprocess.run([program("cc"), "-shared", "-fPIC", "-o", folder / name, STANDINS / "nvml.c"], check=True)
    return folder


def uuid(index):
    return f"GPU-{index:08x}-0000-0000-0000-000000000000"


class Driver:
    def __init__(self, folder, library):
        self.folder = folder
        for name in "processes", "open":
            (folder / name).mkdir(parents=True)
        self.env = {"LD_LIBRARY_PATH": str(library), "STANDIN_NVML": str(folder)}
        self.python = folder / "python"  # for a node's `python`
        exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in self.env.items())
        self.python.write_text(f'#!/bin/sh\n{exports} exec {shlex.quote(PYTHON)} "$@"\n')
        self.python.chmod(0o755)

    def gpus(self, *gpus, cuda=13000):
        """Each GPU is a name, MiB and a compute capability, followed by any of the traits that nvml.c lists."""
        lines = [
            f"{uuid(at)} {mib} {capability} {'+'.join(traits) or 'none'} {name}"
            for at, (name, mib, capability, *traits) in enumerate(gpus)
        ]
        (self.folder / "gpus").write_text("\n".join([str(cuda), *lines]) + "\n")
        return {"python": str(self.python)}

    def hold(self, pid, gpu, mib):
        """The VRAM counts as used for as long as the process lives."""
        (self.folder / "processes" / str(pid)).write_text(f"{uuid(gpu)} {mib}\n")

    def is_open(self):
        return any((self.folder / "open").iterdir())
