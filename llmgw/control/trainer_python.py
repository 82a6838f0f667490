"""The Python that a job runs in on one node, with the packages that are laid over it."""

import json
from functools import cache
from importlib.resources import files

from llmgw.engines.base import dependency
from llmgw.engines.training import trainer_python
from llmgw.model.desired import Desired, Node
from llmgw.model.snapshot import SeenNode
from llmgw.model.training import Job
from llmgw.protocol.launch import Arg

BITSANDBYTES, PYARROW = "bitsandbytes==0.50.2", "pyarrow==27.0.0"


def _wheel(project: str, version: str, sha256: str) -> Arg:
    return dependency("pypi", project=project, file=f"{project}-{version}-py3-none-any.whl", sha256=sha256)


PEFT = _wheel("peft", "0.22.0", "397f09710e3e1b6ad730211468839aa271732b51a50e99d4f44f2a6e8d9a9f0b")
ACCELERATE = _wheel("accelerate", "1.16.0", "180885b6d7b05a19dc2dd6f722c5ce930f615e81e9e5f79d3ca910ddb9e6859e")
_PIP = _wheel("pip", "26.3.1", "5a08f47025d7d2502ca1434017098ba9ad26ab253cbfde8065aa4accc0d22afb")


@cache
def sources() -> dict[str, str]:
    """The built-in trainer's files, by their paths in a job's folder."""
    own = {f"llmgw/trainer/{file.name}": file for file in files("llmgw.trainer").iterdir() if file.name.endswith(".py")}
    own |= {f"llmgw/protocol/{name}": files("llmgw.protocol") / name for name in ("datasets.py", "errors.py")}
    return {"llmgw/__init__.py": "", **{path: own[path].read_text() for path in sorted(own)}}


class TrainerPython:
    """In an image it is the image's `python3`, and packages are installed each time that a container starts."""

    def __init__(self, desired: Desired, job: Job, node: Node, seen: SeenNode) -> None:
        self._job, self._packages = job, _packages(job)
        self.program = (
            "python3" if job.image else trainer_python(job, desired.model_named.get(job.model or ""), node, seen)
        )

    def env(self) -> dict[str, Arg]:
        job, pip = self._job, [_PIP, "/pip"]
        if not job.uses_python:
            return {}
        folders: list[Arg] = []
        modules: list[Arg] = [PEFT, ":", ACCELERATE] if job.lora or not job.image else []
        if self._packages and not job.image:
            folders.append(dependency("overlay", python=self.program, pip=pip, packages=self._packages))
            modules = [folders[0], ":", *modules]
        if job.requirements and not job.image:
            beside = {"python": self.program, "pip": pip, "modules": modules, "installer": _installer()}
            folders.insert(0, dependency("requirements", requirements=job.requirements, **beside))
            modules = [folders[0], ":", *modules]
        if isinstance(own := job.env.get("PYTHONPATH"), str):
            modules = [own, ":", *modules] if modules else [own]
        env: dict[str, Arg] = {"LLMGW_PYTHON": self.program, **({"PYTHONPATH": modules} if modules else {})}
        if job.image:
            return env
        path = [*([folder, "/bin:"] for folder in folders), dependency("folder_of", path=self.program), ":"]
        return {**env, "PATH": [*path, dependency("variable", name="PATH")], "PYTHONNOUSERSITE": "1"}

    def command(self, argv: list[Arg]) -> list[Arg]:
        job = self._job
        if not (job.image and (self._packages or job.requirements)):
            return argv
        scratch = dependency("scratch", files={"install.py": _installer()})
        wishes = json.dumps({"packages": self._packages, "requirements": job.requirements})
        return [self.program, [scratch, "/install.py"], [scratch, "/packages"], [_PIP, "/pip"], wishes, *argv]


def _installer() -> str:
    return sources()["llmgw/trainer/install.py"]


def _packages(job: Job) -> tuple[str, ...]:
    """The job's own, and those that the built-in trainer needs for it, unless the job names another release."""
    if not job.lora:
        return job.packages
    may_be_parquet = any(
        not source.partition("@")[0].endswith((".jsonl", ".json", ".csv")) for source in job.datasets.values()
    )
    needed = [BITSANDBYTES] * bool(job.lora.quantize) + [PYARROW] * may_be_parquet
    named = {package.partition("==")[0].lower() for package in job.packages}
    return (*job.packages, *(package for package in needed if package.partition("==")[0] not in named))
