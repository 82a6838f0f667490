"""ComfyUI, from its git repository."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from threading import Event
from typing import Any, ClassVar

from llmgw.engines import trial
from llmgw.engines.arguments import ProfileProblem
from llmgw.engines.base import Placed, Recipe, dependency, weights
from llmgw.engines.cuda import Requirement
from llmgw.engines.workflows import Client, Outputs, WorkflowEngine, WorkflowRequest
from llmgw.model.codec import encode
from llmgw.model.desired import Profile, Workflow
from llmgw.model.secret import Env
from llmgw.protocol.downloads import NAMED_FILE
from llmgw.protocol.launch import Arg, EngineApi, Exchange, JobQueue
from llmgw.protocol.readiness import EngineCheck

REPOSITORY = "https://github.com/Comfy-Org/ComfyUI.git"
# ComfyUI's requirements do not pin torch. This build is for CUDA 12, and as old as the default version.
TORCH = ["torch==2.8.0", "torchvision==0.23.0", "torchaudio==2.8.0"]
_UNLISTED = ["requests"]  # ComfyUI imports this, but its requirements lack it
_FOLDERS = ("input", "output", "temp", "user")
_PATHS = {"llmgw": {"checkpoints": "models", "diffusion_models": "models", "custom_nodes": "custom_nodes"}}
_GIT: Arg = [dependency("conda", title="git", specs=["git"]), "/bin/git"]
_OWN_FLAGS = {
    **dict.fromkeys(["--listen", "--port", "--tls-keyfile"], "it listens on a loopback port"),
    **dict.fromkeys(["--cuda-device", "--default-device"], "use gpu and gpus_per_node"),
    **dict.fromkeys([f"--{name}-directory" for name in _FOLDERS], "each replica has folders of its own"),
}
_NEEDS_NO_WEIGHTS = {
    "1": {"class_type": "EmptyImage", "inputs": {"width": 64, "height": 64, "batch_size": 1, "color": 0}},
    "2": {"class_type": "SaveImage", "inputs": {"images": ["1", 0], "filename_prefix": "trial"}},
}


class ComfyUi(WorkflowEngine):
    name = "comfyui"
    default_version = "0.3.64"
    api: ClassVar[EngineApi] = {
        "routes": (),
        "workflows": {"/v1/images/generations": "images", "/v1/meshes/generations": "meshes"},
    }
    abbreviates = True

    def recipe(self, placed: Placed) -> Recipe:
        profile, settings, workflow = placed.profile, placed.settings, placed.profile.workflow
        assert workflow
        if not settings.is_installed:
            argv = placed.command
        else:  # by default the database is in the checkout, which replicas share
            database: Arg = ["sqlite:///", dependency("scratch"), "/user/comfyui.db"]
            argv = [self._python(placed), [self._checkout(placed), "/main.py"], "--database-url", database]
        source = weights(profile.source, self.parts(profile, placed.env))
        checkpoint = dependency("within", path=source, name=workflow.checkpoint)
        scratch = dependency(
            "scratch",
            folders=["custom_nodes", *_FOLDERS],
            files={"paths.yaml": json.dumps(_PATHS), "workflow.json": json.dumps(workflow.graph)},
            links={f"models/{workflow.checkpoint}": checkpoint, **_custom_nodes(profile)},
        )
        # No --cuda-device: it would overwrite CUDA_VISIBLE_DEVICES.
        argv += ["--listen", placed.loopback, "--port", dependency("own", name="http")]
        argv += ["--extra-model-paths-config", [scratch, "/paths.yaml"]]
        for name in _FOLDERS:
            argv += [f"--{name}-directory", [dependency("scratch"), f"/{name}"]]
        argv += [] if placed.gpus else ["--cpu"]
        queue: JobQueue = {"path": "/queue", "lists": ["queue_running", "queue_pending"]}
        argv += placed.with_files(profile.args)
        return Recipe(argv, "/system_stats", queue=queue, notes={"workflow": encode(workflow)})

    def parts(self, profile: Profile, env: Env) -> list[str]:
        assert profile.workflow
        return [NAMED_FILE + profile.workflow.checkpoint]

    def _checkout(self, placed: Placed) -> Arg:
        version = self.version(placed.settings)
        revision = f"v{version}" if re.fullmatch(r"\d+(\.\d+)+", version) else version
        return dependency("git", url=placed.settings.repository or REPOSITORY, revision=revision, git=_GIT)

    def _python(self, placed: Placed) -> Arg:
        folders = self._checkout(placed), *_custom_nodes(placed.profile).values()
        prefix = dependency(
            "python",
            title=f"ComfyUI {self.version(placed.settings)}",
            specs=["python 3.12.*", "pip"],
            packages=[*_UNLISTED, *placed.settings.packages],
            requirements=[[folder, "/requirements.txt"] for folder in folders],
            constraints=[pin for pin in TORCH if _project(pin) not in map(_project, placed.settings.packages)],
        )
        return [prefix, "/bin/python"]

    def own_flags(self, profile: Profile) -> Mapping[str, str]:
        return _OWN_FLAGS

    def likely_kinds(self, profile: Profile, env: Env) -> list[str]:
        return ["mesh" if profile.workflow and profile.workflow.output == "meshes" else "image"]

    def small_request(self, profile: Profile, kind: str) -> EngineCheck:
        """No run of a workflow is small, so this only asks whether ComfyUI has what the workflow names."""
        from llmgw.engines.comfyui.client import filled

        workflow = profile.workflow
        assert workflow
        values = {field: workflow.checkpoint if field == "checkpoint" else None for field in workflow.inputs}
        return {"name": "the workflow's check", "path": "/object_info", "body": None, "graph": filled(workflow, values)}

    def requirement(self, version: str) -> Requirement:
        return Requirement(12.0, 7.0)

    def profile_problems(self, profile: Profile) -> Iterator[ProfileProblem]:
        yield from super().profile_problems(profile)
        if profile.context_length:
            yield "context_length", 'ComfyUI has no "context_length"'
        if profile.max_concurrent:
            yield "max_concurrent", 'ComfyUI has no "max_concurrent": it runs one workflow at a time'

    def graph_problem(self, graph: object) -> tuple[str, str] | None:
        if isinstance(graph, dict) and isinstance(graph.get("nodes"), list):
            hint = 'in ComfyUI choose Workflow > "Export (API)", and commit that file'
            return "it is in the editor's format, which the server cannot run", hint
        if not isinstance(graph, dict) or not graph:
            return "it is not a workflow in API format: an object with a key per node", ""
        for key, node in graph.items():
            if not (isinstance(node, dict) and "class_type" in node and isinstance(node.get("inputs"), dict)):
                return f'its node {json.dumps(key[:60])} lacks "class_type" or "inputs"', ""
        return None

    def input_names(self, graph: Mapping[str, Any]) -> list[str]:
        return [f"{id}.{name}" for id, node in graph.items() for name in node["inputs"]]

    def default_inputs(self, graph: Mapping[str, Any]) -> dict[str, str]:
        """The checkpoint goes to the workflow's loader, if it has only one."""
        for name in "ckpt_name", "unet_name":
            loaders = [input for input in self.input_names(graph) if input.endswith(f".{name}")]
            if len(loaders) == 1:
                return {"checkpoint": loaders[0]}
        return {}

    def run(
        self, client: Client, workflow: Workflow, request: WorkflowRequest, timeout: float, cancelled: Event
    ) -> Outputs:
        from llmgw.engines.comfyui.client import run

        return run(client, workflow, request, timeout, cancelled)

    def trial_profile(self, profile: Profile) -> Profile:
        """It keeps the custom nodes, whose requirements are part of the environment."""
        assert profile.workflow
        return trial.tiny_profile(profile, source="/dev/null", workflow=replace(profile.workflow, graph={}))

    def trial_checks(self, placed: Placed) -> dict[str, list[Arg]]:
        return trial.torch_checks(self._python(placed), placed, ["torchvision", "torchaudio", *_UNLISTED])

    def trial_exchanges(self, model: str) -> list[Exchange]:
        return [
            {"path": "/prompt", "body": {"prompt": _NEEDS_NO_WEIGHTS}, "expected": "prompt_id"},
            {"path": "/history", "body": None, "expected": ".png"},
        ]


def _custom_nodes(profile: Profile) -> dict[str, Arg]:
    assert profile.workflow
    return {
        f"custom_nodes/{node.folder}": dependency("git", url=node.repo, revision=node.revision, git=_GIT)
        for node in profile.workflow.nodes
    }


def _project(package: str) -> str:
    return re.split(r"[^\w.-]", package)[0].lower()


ENGINE = ComfyUi()
