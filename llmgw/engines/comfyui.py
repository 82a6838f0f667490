"""ComfyUI, from its git repository."""

import json
import re
from collections.abc import Iterator
from typing import ClassVar

from llmgw.engines.base import Engine, Objection, Placed, Recipe, Word, need, on_node, weights
from llmgw.model.codec import encode
from llmgw.model.desired import Profile

REPOSITORY = "https://github.com/Comfy-Org/ComfyUI.git"
# Its requirements leave torch open. This one is built for CUDA 12, and is of the default version's time.
TORCH = ["torch==2.8.0", "torchvision==0.23.0", "torchaudio==2.8.0"]
_FOLDERS = ("input", "output", "temp", "user")
_PATHS = {"llmgw": {"checkpoints": "models", "diffusion_models": "models", "custom_nodes": "custom_nodes"}}
_GIT: Word = [need("conda", title="git", specs=["git"]), "/bin/git"]


class ComfyUi(Engine):
    name = "comfyui"
    default_version = "0.3.64"
    chats = False
    abbreviates = True
    own_flags: ClassVar = {
        **dict.fromkeys(["--listen", "--port", "--tls-keyfile"], "it listens on a loopback port"),
        **dict.fromkeys(["--cuda-device", "--default-device"], "use gpu and gpus_per_node"),
        **dict.fromkeys([f"--{name}-directory" for name in _FOLDERS], "each replica has folders of its own"),
    }

    def recipe(self, placed: Placed) -> Recipe:
        profile, settings, workflow = placed.profile, placed.settings, placed.profile.workflow
        assert workflow
        nodes = {
            f"custom_nodes/{node.folder}": need("git", url=node.repo, revision=node.revision, git=_GIT)
            for node in workflow.nodes
        }
        if settings.command:
            argv = [on_node(word) for word in settings.command]
        else:
            version = self.version(settings)
            revision = f"v{version}" if re.fullmatch(r"\d+(\.\d+)+", version) else version
            checkout = need("git", url=settings.repository or REPOSITORY, revision=revision, git=_GIT)
            prefix = need(
                "python",
                title=f"ComfyUI {version}",
                specs=["python 3.12.*", "pip"],
                requirements=[[folder, "/requirements.txt"] for folder in (checkout, *nodes.values())],
                constraints=TORCH,
            )
            # Its database would be in the checkout, which replicas share.
            argv = [[prefix, "/bin/python"], [checkout, "/main.py"], "--database-url", "sqlite:///:memory:"]
        checkpoint = need("within", path=weights(profile.source), name=workflow.checkpoint)
        scratch = need(
            "scratch",
            folders=["custom_nodes", *_FOLDERS],
            files={"paths.yaml": json.dumps(_PATHS), "workflow.json": json.dumps(workflow.graph)},
            links={f"models/{workflow.checkpoint}": checkpoint, **nodes},
        )
        # No --cuda-device: it would overwrite CUDA_VISIBLE_DEVICES.
        argv += ["--listen", "127.0.0.1", "--port", need("own", name="http")]
        argv += ["--extra-model-paths-config", [scratch, "/paths.yaml"]]
        for name in _FOLDERS:
            argv += [f"--{name}-directory", [need("scratch"), f"/{name}"]]
        argv += [] if placed.cards else ["--cpu"]
        queue = {"path": "/queue", "lists": ["queue_running", "queue_pending"]}
        return Recipe([*argv, *profile.args], "/system_stats", queue=queue, notes={"workflow": encode(workflow)})

    def cuda_needed(self, version: str) -> float:
        return 12.0

    def objections(self, profile: Profile) -> Iterator[Objection]:
        yield from super().objections(profile)
        if profile.context_length:
            yield "context_length", 'ComfyUI has no "context_length"'
        if profile.tp != profile.gpus_per_node:
            yield "tp", 'ComfyUI has no "tp"'


ENGINE = ComfyUi()
