"""ComfyUI, from its git repository."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.resources import files
from typing import Any, ClassVar

from llmgw.engines import trial
from llmgw.engines.arguments import ProfileProblem
from llmgw.engines.base import Placed, Recipe, dependency, weights
from llmgw.engines.cuda import Requirement, runs_cuda_13
from llmgw.engines.memory import allocatable_mib
from llmgw.engines.workflows import Attempt, Client, Outputs, WorkflowEngine, WorkflowRequest
from llmgw.model.desired import Profile, Workflow
from llmgw.model.secret import Env
from llmgw.protocol.downloads import NAMED_FILE
from llmgw.protocol.launch import Arg, EngineApi, Exchange, JobQueue
from llmgw.protocol.readiness import EngineCheck

REPOSITORY = "https://github.com/Comfy-Org/ComfyUI.git"
# ComfyUI's requirements do not pin torch. The first is as old as the default version. The others are for releases from
# 0.4 on: the last for CUDA 12, and the first for CUDA 13, which those releases prefer.
_TORCH_OF_0_3 = ["torch==2.8.0", "torchvision==0.23.0", "torchaudio==2.8.0"]
_TORCH_FOR_CUDA_12 = ["torch==2.10.0", "torchvision==0.25.0", "torchaudio==2.10.0"]
_TORCH_FOR_CUDA_13 = ["torch==2.11.0", "torchvision==0.26.0", "torchaudio==2.11.0"]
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
        "workflows": {
            "/v1/images/generations": "images",
            "/v1/images/edits": "images",
            "/v1/meshes/generations": "meshes",
            "/v1/audio/generations": "audio",
            "/v1/videos/generations": "video",
        },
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
        scratch, share = self._scratch(placed, workflow), profile.share_mib
        # No --cuda-device: it would overwrite CUDA_VISIBLE_DEVICES.
        argv += ["--listen", placed.loopback, "--port", dependency("own", name="http")]
        argv += ["--extra-model-paths-config", [scratch, "/paths.yaml"]]
        for name in _FOLDERS:
            argv += [f"--{name}-directory", [dependency("scratch"), f"/{name}"]]
        argv += [] if placed.gpus else ["--cpu"]
        queue: JobQueue = {"path": "/queue", "lists": ["queue_running", "queue_pending"], "submit": "/prompt"}
        argv += placed.with_files(profile.args)
        env = {"LLMGW_TORCH_LIMIT_MIB": str(int(allocatable_mib(share)))} if share else {}
        return Recipe(argv, "/system_stats", env, queue=queue, notes={"workflow": workflow.written})

    def _scratch(self, placed: Placed, workflow: Workflow) -> Arg:
        profile, named = placed.profile, {*workflow.files, *workflow.contents}
        links = {_place(name): weights(source) for name, source in workflow.files.items()}
        if profile.source:
            source = weights(profile.source, self.parts(profile, placed.env))
            links[f"models/{workflow.checkpoint}"] = dependency("within", path=source, name=workflow.checkpoint)
        for name, checkout in _custom_nodes(profile).items():
            links[name] = [self._environment(placed), f"/{name}"] if placed.settings.is_installed else checkout
        folders = {name.partition("/")[0] for name in named} - {"input"}
        paths = {**_PATHS, **({"llmgw_files": {name: f"files/{name}" for name in sorted(folders)}} if folders else {})}
        texts = {"paths.yaml": json.dumps(paths), "workflow.json": json.dumps(workflow.graph)}
        if profile.share_mib:
            texts["custom_nodes/llmgw_vram_limit.py"] = (files(__name__) / "vram_limit.py").read_text()
        data = {_place(name): content for name, content in workflow.contents.items()}
        return dependency("scratch", folders=["custom_nodes", *_FOLDERS], files=texts, links=links, data=data)

    def parts(self, profile: Profile, env: Env) -> list[str]:
        assert profile.workflow
        return [NAMED_FILE + profile.workflow.checkpoint]

    def _checkout(self, placed: Placed) -> Arg:
        version = self.version(placed.settings)
        revision = f"v{version}" if re.fullmatch(r"\d+(\.\d+)+", version) else version
        return dependency("git", url=placed.settings.repository or REPOSITORY, revision=revision, git=_GIT)

    def _environment(self, placed: Placed) -> Arg:
        checkout, nodes = self._checkout(placed), _custom_nodes(placed.profile)
        return dependency(
            "python",
            title=f"ComfyUI {self.version(placed.settings)}",
            specs=["python 3.12.*", "pip"],
            packages=[*_UNLISTED, *placed.settings.packages],
            requirements=[[checkout, "/requirements.txt"]],
            constraints=self._torch(placed),
            **({"plugins": nodes, "plugin_env": {"COMFYUI_PATH": checkout}} if nodes else {}),
        )

    def _python(self, placed: Placed) -> Arg:
        return [self._environment(placed), "/bin/python"]

    def _torch(self, placed: Placed) -> list[str]:
        """The config's own packages replace llmgw's pins. The other two fit one torch only, so they go with it."""
        named = set(map(_project, placed.settings.packages))
        return [] if "torch" in named else [pin for pin in self._torch_pins(placed) if _project(pin) not in named]

    def _torch_pins(self, placed: Placed) -> list[str]:
        release = re.fullmatch(r"v?(\d+)\.(\d+)[.\d]*", self.version(placed.settings))
        if not release or (int(release[1]), int(release[2])) < (0, 4):
            return _TORCH_OF_0_3
        return _TORCH_FOR_CUDA_13 if runs_cuda_13(placed.cuda, placed.gpus) else _TORCH_FOR_CUDA_12

    def own_flags(self, profile: Profile) -> Mapping[str, str]:
        return _OWN_FLAGS

    def likely_kinds(self, profile: Profile, env: Env) -> list[str]:
        output = profile.workflow.output if profile.workflow else "images"
        return [{"images": "image", "meshes": "mesh"}.get(output, output)]

    def small_request(self, profile: Profile, kind: str) -> EngineCheck:
        """No run of a workflow is small, so this only asks whether ComfyUI has what the workflow names."""
        from llmgw.engines.comfyui.graph import filled

        workflow = profile.workflow
        assert workflow
        values = {target: None for field in workflow.inputs for target in workflow.targets(field)}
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

    def run(self, client: Client, workflow: Workflow, request: WorkflowRequest, attempt: Attempt) -> Outputs:
        from llmgw.engines.comfyui.client import Job

        return Job(client, workflow, request, attempt).outputs()

    def trial_profile(self, profile: Profile) -> Profile:
        """It keeps the custom nodes, whose requirements are part of the environment."""
        assert profile.workflow
        bare = replace(profile.workflow, graph={}, files={}, repo_files={}, contents={})
        return trial.tiny_profile(profile, source="", workflow=bare)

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
        f"custom_nodes/{node.folder}": dependency(
            "git", url=node.repo, revision=node.revision, git=_GIT, submodules=True
        )
        for node in profile.workflow.nodes
    }


def _place(name: str) -> str:
    """Of one of the workflow's files, in the replica's folder."""
    return name if name.startswith("input/") else f"files/{name}"


def _project(package: str) -> str:
    return re.split(r"[^\w.-]", package)[0].lower()


ENGINE = ComfyUi()
