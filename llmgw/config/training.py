"""training/ and runtimes/ to jobs."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from llmgw.config.catalog import gpu_requirement
from llmgw.config.entry import Entry, Names, seconds
from llmgw.config.files import Files
from llmgw.config.job_inputs import Inputs
from llmgw.config.problems import ConfigError
from llmgw.config.settings import check_secret_file, duration, read_env
from llmgw.config.sources import check_source
from llmgw.engines import engine_named
from llmgw.engines.training import estimate
from llmgw.model.codec import decode
from llmgw.model.desired import Desired, Model
from llmgw.model.lock import Lock
from llmgw.model.secret import Secret
from llmgw.model.source import FORM, hub_source, respelt
from llmgw.model.text import did_you_mean, no_node
from llmgw.model.training import INITIALIZERS, LORA, Initializer, Job, Lora, Reading, Resources

_OWN_VARIABLES = ("PET_NNODES", "PET_NPROC_PER_NODE", "PET_NODE_RANK", "PET_MASTER_ADDR", "PET_MASTER_PORT")


def read_jobs(
    runtimes: Iterable[Entry], entries: Iterable[Entry], desired: Desired, files: Files, lock: Lock, warnings: list[str]
) -> tuple[Job, ...]:
    names, templates = Names("a runtime"), {}
    for entry in runtimes:
        names.claim(entry["name"], entry, "name")
        if entry["name"] == LORA:
            entry.refuse("name", f'"{LORA}" is the built-in runtime', "choose another name")
        templates[entry["name"]] = entry
    names, jobs = Names("a job"), []
    for entry in entries:
        names.claim(entry["name"], entry, "name")
        runtime = entry.get("runtime", LORA)
        if runtime == LORA or runtime in templates:
            layers = [entry] if runtime == LORA else [templates[runtime], entry]
            jobs.append(_Reader(layers, desired, files, lock).job(warnings))
        else:
            hint = did_you_mean(runtime, [LORA, *templates]) or "runtimes are read from runtimes/"
            entry.refuse_reference("runtime", f'there is no runtime named "{runtime}"', hint)
    return tuple(sorted(jobs, key=lambda job: job.name))


def _last(layers: list[Entry], key: str, default: Any = None) -> Any:
    return next((layer[key] for layer in reversed(layers) if key in layer), default)


def _last_with(layers: list[Entry], *keys: str) -> Entry:
    return next((layer for layer in reversed(layers) if any(key in layer for key in keys)), layers[-1])


def _merged(layers: list[Entry], key: str) -> dict[str, Any]:
    return {name: value for layer in layers for name, value in layer.get(key, {}).items()}


def _resources(layers: list[Entry]) -> Resources:
    return Resources(**_merged(layers, "resources"))


class _Reader:
    def __init__(self, layers: list[Entry], desired: Desired, files: Files, lock: Lock) -> None:
        self._layers, self._entry, self._desired, self._files, self._lock = layers, layers[-1], desired, files, lock
        self._built_in = len(layers) == 1

    def job(self, warnings: list[str]) -> Job:
        entry, layers = self._entry, self._layers
        self._check()
        model, gang = self._model(), layers[0].child("gang")
        every = entry.get("lora", {}).get("checkpoint_every")
        chooser, timer = (_last_with(layers, *keys) for keys in (("gpu", "gpu_class"), ("timeout",)))
        declines_gpus = chooser is not entry and entry.get("resources", {}).get("gpus") == 0
        job = Job(
            name=entry["name"],
            runtime=entry.get("runtime", LORA),
            model=entry.get("model"),
            base=self._base(model),
            lora=decode(Lora, entry.get("lora", {})) if self._built_in else None,
            max_loss=entry.get("gate", {}).get("max_loss"),
            serve=entry.get("serve", False),
            suspend=entry.get("suspend", False),
            node=entry.get("node"),
            share_mib=entry.get("gpu_memory_mib"),
            num_nodes=_last(layers, "num_nodes", 1),
            num_proc_per_node=str(_last(layers, "num_proc_per_node", 1)),
            torch=layers[0].get("torch", False),
            gang_timeout=seconds(gang.get("timeout", "120s")) if "gang" in layers[0] else None,
            command=tuple(_last(layers, "command", ())),
            args=tuple(_last(layers, "args", ())),
            env=self._env(layers),
            resources=_resources(layers),
            packages=tuple(_last(layers, "packages", ())),
            initializers={kind: found for kind in INITIALIZERS if (found := self._initializer(kind))},
            labels=_merged(layers, "labels"),
            annotations=_merged(layers, "annotations"),
            need=None if declines_gpus else gpu_requirement(chooser),
            node_selector=_merged(layers, "node_selector"),
            priority=_last(layers, "priority", 0),
            timeout=duration(timer, "timeout", shortest=1) if "timeout" in timer else None,
            image=(image := _last(layers, "image")) and self._lock.pin_image(image),
            requirements=self._requirements(_last_with(layers, "requirements")),
            reading=decode(Reading, entry.data),
            checkpoint_steps=None if isinstance(every, str) else every and int(every),
            checkpoint_seconds=seconds(every) if isinstance(every, str) else None,
        )
        if self._built_in:
            processes = str(_last(layers, "num_proc_per_node", job.gpu_count or 1))
            job = replace(job, num_proc_per_node=processes, torch=job.num_nodes > 1 or processes != "1")
        elif job.torch and job.gpu_count > 1 and _last(layers, "num_proc_per_node") is None:
            idle = f"runs one process on each node, which leaves {job.gpu_count - 1} of its {job.gpu_count} GPUs idle"
            warnings.append(f"{entry.where('name')}: the job {job.name} {idle}; set num_proc_per_node: auto")
        inputs = Inputs(job, layers, self._files, self._lock, warnings)
        pin = self._lock.sources.get(entry.get("base") or (model.source if model else ""))
        return replace(inputs.job(), estimate=estimate(job.lora, pin, inputs.longest) if job.lora and pin else None)

    def _requirements(self, owner: Entry) -> tuple[str, ...]:
        """A list, or the name of a file that has one on each line."""
        if not isinstance(name := owner.get("requirements", ()), str):
            return tuple(name)
        try:
            file = self._files.read(name)
        except ConfigError as error:
            owner.refuse_file("requirements", error)
            return ()
        lines = [re.sub(r"(^|\s)#.*", "", line).strip() for line in file.text.splitlines()]
        hint = "set PIP_INDEX_URL or PIP_EXTRA_INDEX_URL under download_env for another index"
        for number, line in enumerate(lines, 1):
            if line and not re.fullmatch(r"[A-Za-z0-9](?:(?! --)[^\\\0])*", line):
                owner.problems.append(
                    file.problem(number, "a requirement begins with a name, and takes no options", hint)
                )
        return tuple(filter(None, lines))

    def _check(self) -> None:
        entry = self._entry
        if "node" in entry and entry["node"] not in self._desired.node_named:
            entry.refuse("node", *no_node(entry["node"], self._desired.node_named))
        self._check_reading()
        if self._built_in:
            for key in ("model", "data"):
                if key not in entry:
                    entry.refuse(
                        "name",
                        f'"{key}" is missing',
                        "the built-in runtime trains an adapter on the examples in that file",
                    )
            if "gate" in entry and "data" not in entry["gate"]:
                entry.refuse("gate", '"data" is missing', "name the held-out examples")
            for key in ("command", "args", "files", "initializers"):
                if key in entry:
                    entry.refuse(key, f'the built-in runtime takes no "{key}"', "write one of your own in runtimes/")
            return
        if "lora" in entry:
            entry.refuse("lora", '"lora" is for the built-in runtime', "give your own script its settings in args")
        installs = _last(self._layers, "requirements") or _last(self._layers, "packages")
        if not _last(self._layers, "command") and (installs or not _last(self._layers, "image")):
            entry.refuse("runtime", f'neither the job nor the runtime "{entry["runtime"]}" has a "command"')
        if entry.get("serve") and "model" not in entry:
            entry.refuse("serve", '"serve" needs the "model" that the adapter is for')

    def _check_reading(self) -> None:
        entry = self._entry
        named = [name.strip().lower() for name in entry.get("ignore_fields", ())]
        for part, name in entry.get("columns", {}).items():
            if name.strip().lower() in named:
                entry.child("columns").refuse(part, f'"{name}" is named twice, in columns or in ignore_fields')
            named.append(name.strip().lower())
        if not self._built_in and entry.get("data", "").startswith(("hf://", "/", "~/")):
            for key in sorted({"columns", "ignore_fields", "skip_invalid"} & entry.data.keys()):
                entry.refuse(
                    key, f'"{key}" has no effect here', "your own trainer gets data from outside the repo as it is"
                )

    def _model(self) -> Model | None:
        entry, models = self._entry, self._desired.model_named
        model = models.get(entry.get("model"))
        if "model" in entry and not model:
            entry.refuse_reference(
                "model", f'the catalog has no model named "{entry["model"]}"', did_you_mean(entry["model"], models)
            )
        elif model and entry.get("serve"):
            if entry["name"] in model.adapters:
                entry.refuse("name", f'{model.name} has an adapter named "{entry["name"]}" already')
            if not any(engine_named(profile.engine).serves_adapters for profile in model.profiles):
                entry.refuse("serve", f"{model.name} runs on an engine that serves no adapters")
        return model

    def _base(self, model: Model | None) -> str | None:
        entry = self._entry
        check_source(entry, "base")
        base = entry.get("base") or (model.source if model and self._built_in else None)
        if base == "":
            entry.refuse("model", f'{entry["model"]} has no "source" to train on', 'set "base"')
        if base and "gguf" in base.lower().rpartition("/")[2]:
            hint = 'set "base" to the safetensors that it was made from'
            entry.refuse("base" if "base" in entry else "model", f"{base} is GGUF, which cannot be trained on", hint)
        return base and self._lock.pin(base)

    def _env(self, layers: list[Entry]) -> dict[str, str | Secret]:
        for layer in layers:
            for name in layer.get("env", {}).keys() & _OWN_VARIABLES:
                hint = "use num_nodes and num_proc_per_node, on a runtime with torch: true"
                layer.child("env").refuse(name, f"{name} cannot be set: llmgw sets it", hint)
        return {name: value for layer in layers for name, value in read_env(layer, self._files).items()}

    def _initializer(self, kind: str) -> Initializer | None:
        layers = [
            layer.child("initializers").child(kind) for layer in self._layers if kind in layer.get("initializers", ())
        ]
        if not layers:
            return None
        uri, command, secret = (_last(layers, key) for key in ("storage_uri", "command", "secret"))
        if not command and not (uri or "").startswith(("hf://", "/", "~/")):
            message, meant = (
                f'the {kind} initializer needs a "command", or an hf:// address or a path',
                respelt(uri or ""),
            )
            layers[-1].refuse("storage_uri", message, f"write {meant}" if meant else "")
        elif not command and uri.startswith("hf://") and not hub_source(uri):
            meant = respelt(uri)
            _last_with(layers, "storage_uri").refuse(
                "storage_uri", f"{uri} is not of the form {FORM}", f"write {meant}" if meant else ""
            )
        for layer in layers:
            if "file" in layer.get("secret", {}):
                check_secret_file(layer.child("secret"), self._files)
        return Initializer(
            uri, tuple(command or ()), self._env(layers), secret and Secret(**secret), _resources(layers)
        )
