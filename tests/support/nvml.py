"""Cards for an agent to find: the real pynvml, on a stand-in for the driver's library."""

import shlex
import subprocess

from tests.support.tools import PYTHON, STANDINS, program


def build_library(folder):
    subprocess.run(
        [program("cc"), "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", STANDINS / "nvml.c"], check=True
    )
    return folder


class Driver:
    def __init__(self, folder, library):
        self.folder = folder
        (folder / "processes").mkdir(parents=True)
        self.python = folder / "python"  # for a node's `python`
        exports = f"LD_LIBRARY_PATH={shlex.quote(str(library))} STANDIN_NVML={shlex.quote(str(folder))}"
        self.python.write_text(f'#!/bin/sh\n{exports} exec {shlex.quote(PYTHON)} "$@"\n')
        self.python.chmod(0o755)

    def cards(self, *cards, cuda=13000):
        """Each is (name, MiB, capability) and, if it has one, a fault: lost, mig, unified, hangs or reordered."""
        lines = [
            f"GPU-{at:04x}-standin {mib} {capability} {(*fault, 'none')[0]} {name}"
            for at, (name, mib, capability, *fault) in enumerate(cards)
        ]
        (self.folder / "cards").write_text("\n".join([str(cuda), *lines]) + "\n")
        return {"python": str(self.python)}

    def hold(self, pid, card, mib):
        """Memory counts as used for as long as the process lives."""
        (self.folder / "processes" / str(pid)).write_text(f"GPU-{card:04x}-standin {mib}\n")
