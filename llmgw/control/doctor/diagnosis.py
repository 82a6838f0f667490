"""Finds the cause in the output of a failed install or engine, and suggests a fix."""

import re
from collections.abc import Sequence

from llmgw.engines.base import Placed
from llmgw.protocol.errors import ErrorKind

_NETWORK = "set HTTPS_PROXY, SSL_CERT_FILE, PIP_INDEX_URL, LLMGW_CONDA_CHANNEL or HF_ENDPOINT under download_env"
# The first pattern that matches any line wins, so root causes come before their consequences.
_KNOWN = [
    ("No space left|not enough disk|quota exceeded", "free some disk space, or point workdir at a larger disk"),
    (
        "driver .*(is too old|insufficient)|unsupported toolchain",
        "upgrade the driver, or set {version} to a release for an older CUDA",
    ),
    (
        "no kernel image|not compatible with the current PyTorch|Unsupported gpu architecture",
        "this build has no code for the GPU; set {version} or engines.{engine}.command to one that has",
    ),
    ("out of memory|OutOfMemory|less than desired GPU memory", "free some VRAM on that GPU, and run doctor again"),
    (
        "libcuda.so.*(cannot open|not found)|Found no NVIDIA driver|No CUDA GPUs|no CUDA-capable|CUDA unknown error"
        "|failed to initialize CUDA|CUDA driver initialization failed|invalid device: CUDA|system not yet initialized"
        "|CUDA driver is a stub|cudaGetDeviceCount",
        "see that libcuda.so.1 is installed, that the engine's user can open /dev/nvidia* with nvidia-uvm, "
        "and that nvidia-fabricmanager runs on a machine with NVSwitch",
    ),
    (
        r"GLIBC(XX)?_[\d.]+' not found|__glibc",
        "the node's Linux is too old for this build; set engines.{engine}.command",
    ),
    ("No module named|Please install", "add the package that it lacks to engines.{engine}.packages"),
    (
        r"Could not find nvcc|cannot execute 'cc1plus'|(nvcc|cicc|ninja|[cg]\+\+|gcc)'?: (command )?not found"
        r"|Failed to find C compiler|fatal error: \S+\.h: No such file",
        "it builds kernels with nvcc, a C++ compiler and ninja: give it those through PATH and CUDA_HOME under env, "
        "or remove its command and those variables so that llmgw installs them",
    ),
    (
        "CERTIFICATE_VERIFY_FAILED|Name or service not known|Temporary failure in name resolution|ProxyError"
        "|Could not resolve host",
        _NETWORK,
    ),
    (
        "No matching distribution|ResolutionImpossible|No candidates were found|Cannot solve|couldn't find remote ref",
        "check {version} and the packages, and that the node's package mirrors have them",
    ),
    (
        "cannot be run",
        "see that it is there and executable, or remove engines.{engine}.command so that llmgw installs one",
    ),
    ("was killed by signal 9", "the kernel may have run out of memory; see `dmesg`, and set MAX_JOBS: 2 under env"),
    ("was killed by signal 4", "the node's CPU lacks instructions that this build uses; set engines.{engine}.command"),
    (r"not (ready|done) after \d+s", "raise start_timeout on the profile or under policy"),
]
_ERROR = re.compile(r"\b(\w*(Error|Exception)|error|ERROR|fatal): ")


def diagnose(placed: Placed, error: str, lines: Sequence[str], kind: ErrorKind) -> tuple[str, str]:
    """`error` is what the supervisor saw, and `kind` whose fault it took that to be."""
    engine = placed.profile.engine
    version = f"the version of profile {placed.profile.name}" if placed.profile.version else f"engines.{engine}.version"
    output = [
        line.strip() for line in lines if line.strip() and not line.startswith("llmgw: ") and "Warning:" not in line
    ]
    if placed.settings.declared or placed.settings.image:  # the known fixes are about what llmgw itself chooses
        cause = [line for line in output if _ERROR.search(line)][-1:]
        return ": ".join([error, *cause]), f"read its log, and check engines.{engine}"
    for pattern, fix in _KNOWN:
        if line := next((line for line in (error, *reversed(output)) if re.search(pattern, line)), None):
            return line, fix.format(engine=engine, version=version)
    error_lines = [line for line in output if _ERROR.search(line) and "See root cause above" not in line] or output
    usual = f"read its log, and check {f'engines.{engine}.command' if placed.settings.command else version}"
    return ": ".join([error, *error_lines[-1:]]), _NETWORK if kind in (ErrorKind.DOWNLOAD, ErrorKind.WEIGHTS) else usual
