"""A launch and a whole config as flat settings, under the names that users write, for a plan to compare.

Nodes and the cluster state store them, so the names and the values' forms are a released format. A setting that has its
default is left out, so that a later release's new settings show no change. The values of `env` are always hidden, and
so is any value whose name says that it is a credential.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from llmgw.model.changes import Settings, hidden
from llmgw.model.codec import encode
from llmgw.model.desired import Desired, Model, Node, Policy, Profile
from llmgw.model.digest import digest, revision, written_launch
from llmgw.model.gateway import ApiKey, Gateway
from llmgw.model.secret import Env
from llmgw.model.slurm import Slurm, Window
from llmgw.model.snapshot import RecordedSettings
from llmgw.model.text import DAYS, count, duration, iso
from llmgw.model.training import Job
from llmgw.model.upstream import Upstream

_AS_WRITTEN = {"share_mib": "gpu_memory_mib", "direct": "gateway.direct", "excluded": "gpus.exclude"}
_COUNTS = ("park_after", "max_rollouts", "keepers")  # the rest of the policy is durations
_DEFAULTS: dict[str, Settings] = {"model": {"priority": 0}, "node": {"state": "ready"}}
_DEFAULTS |= {"api_key": {"models": "all"}, "team": {"models": "all"}}
_CREDENTIAL = re.compile(r"(^-hft|(hf|auth|access)[-_]?token|api[-_]?key|secret|password)$", re.IGNORECASE)
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)")
_NO_NODE = Node("", "")


def launch_settings(profile: Profile, node: Node) -> Settings:
    written = written_launch(profile, node)
    if workflow := written.pop("workflow", None):
        graph = {
            id: {"class_type": each["class_type"], **each["inputs"], "_meta": each.get("_meta")}
            for id, each in workflow["graph"].items()
        }
        written[profile.engine] = {**workflow, "graph": None, "workflow": graph}
    return _flat(_without_credentials(written))


def config_settings(desired: Desired) -> RecordedSettings:
    """Each subject is named `KIND` or `KIND/NAME`."""
    subjects = {
        "cluster": {"shared_path": desired.shared_path},
        "policy": _policy(encode(desired.policy)),
        "gateway": _gateway(desired.gateway, encode(desired.gateway)),
        "slurm": _slurm(desired.slurm) if desired.slurm else {},
        **{f"api_key/{key.name}": _api_key(key) for key in desired.gateway.keys or ()},
        **{f"team/{team.name}": {**encode(team), "name": None} for team in desired.gateway.teams},
        **{f"node/{node.name}": _node(node) for node in desired.nodes},
        **{f"model/{model.name}": _model(model) for model in desired.models},
        **{f"upstream/{upstream.name}": _upstream(upstream) for upstream in desired.upstreams},
        **{f"job/{job.name}": _job(job) for job in desired.jobs},
    }
    return RecordedSettings(revision(desired), subjects={name: _flat(each) for name, each in subjects.items()})


def defaults(kind: str) -> Settings:
    """What a setting is while it is left out, where that is worth showing."""
    if kind == "policy":
        return _policy(vars(Policy()))
    if kind == "gateway":
        return _flat(_gateway(Gateway(), vars(Gateway()))) | {"keys": "not required"}
    return _DEFAULTS.get(kind, {})


def _flat(data: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in data.items():
        name = prefix + key if prefix else _AS_WRITTEN.get(key, key)
        if isinstance(value, dict) and value.keys() != {"hidden"}:
            flat |= _flat(value, f"{name}.")
        elif isinstance(value, str) and _CREDENTIAL.search(key):
            flat[name] = hidden(digest(value))
        elif value is not None:
            flat[name] = list(value) if isinstance(value, tuple) else value
    return flat


def _without_credentials(data: Mapping[str, Any]) -> dict[str, Any]:
    lists = {key: _arguments(data[key]) for key in ("args", "command", "container_args") if key in data}
    return {**data, **lists, "env": _env(data.get("env", {}))}


def _arguments(args: Sequence[str]) -> list[str]:
    shown = []
    for before, argument in zip(("", *args), args, strict=False):
        flag, equals, _ = argument.partition("=")
        if before.startswith("-") and "=" not in before and not flag.startswith("-") and _CREDENTIAL.search(before):
            shown.append(_masked(argument))
        elif equals and _CREDENTIAL.search(flag):
            shown.append(f"{flag}={_masked(argument)}")
        else:
            shown.append(_LOGIN_IN_URL.sub(lambda login: _masked(login[0]), argument))
    return shown


def _masked(text: str) -> str:
    return f"[hidden {digest(text)[:8]}]"


def _env(env: Env) -> dict[str, Any]:
    return {name: hidden(digest([name, value])) for name, value in env.items()}


def _policy(data: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value if key in _COUNTS else duration(value) for key, value in data.items()}


def _gateway(gateway: Gateway, data: Mapping[str, Any]) -> dict[str, Any]:
    """The files for TLS are left out, since their paths differ between checkouts."""
    return {
        **data,
        "listen": "{}:{}".format(*gateway.listen) if "listen" in data else None,
        "wait": duration(gateway.wait) if "wait" in data else None,
        "request_timeout": gateway.request_timeout and duration(gateway.request_timeout),
        "teams": None,
        "cors": gateway.cors or None,
        "tls": True if gateway.tls else None,
        "keys": None if gateway.keys is None else "required",
    }


def _api_key(key: ApiKey) -> dict[str, Any]:
    return {**encode(key), "name": None, "hash": hidden(digest(key.hash)), "expires": key.expires and iso(key.expires)}


def _slurm(slurm: Slurm) -> dict[str, Any]:
    data = encode(slurm)
    durations: dict[str, str] = {key: duration(data[key]) for key in ("min_stay", "requeue_after") if key in data}
    nodes = [name if name == known_as else f"{name} as {known_as}" for name, known_as in sorted(slurm.nodes.items())]
    return {
        **data,
        **durations,
        "nodes": nodes or None,
        "windows": list(map(_window, slurm.windows)) or None,
        "lent": _lent(slurm.lent, slurm.lent_gpus) or None,
        "on_demand": _lent(slurm.pool, slurm.pool_gpus) or None,
        **dict.fromkeys(("pool", "lent_gpus", "pool_gpus")),
        "containers": slurm.containers and (data["containers"] or True),
    }


def _lent(names: Iterable[str], gpus: Mapping[str, int]) -> list[str]:
    return [f"{count(gpus[name], 'GPU')} of {name}" if name in gpus else name for name in names]


def _window(window: Window) -> str:
    opens, closes = (f"{minutes // 60:02}:{minutes % 60:02}" for minutes in (window.opens, window.closes))
    closes = closes if window.closing_day is None else f"{DAYS[window.closing_day]} {closes}"
    days = ",".join(DAYS[day] for day in window.days)
    nodes = ",".join(_lent(window.nodes, window.gpus))
    return f"{nodes}: {days} {opens} to {closes} {window.timezone}" + ", reserved" * window.reserve


def _node(node: Node) -> dict[str, Any]:
    """The files for SSH are left out, since their paths differ between checkouts."""
    data = encode(node)
    ssh = {key: value for key, value in data.get("ssh", {}).items() if key in ("user", "port", "timeout", "client")}
    engines = {name: {**_without_credentials(each), "declared": None} for name, each in data.get("engines", {}).items()}
    own = {"name": None, "ssh": ssh, "engines": engines, "download_env": _env(data.get("download_env", {}))}
    return {**_without_credentials(data), **own}


def _upstream(upstream: Upstream) -> dict[str, Any]:
    data = encode(upstream)
    return {**data, "name": None, "kind": None, "timeout": duration(upstream.timeout) if "timeout" in data else None}


def _model(model: Model) -> dict[str, Any]:
    scaling = {"min": model.min_replicas, "max": model.max_replicas, "idle_after": duration(model.idle_after)}
    scaling["requests_per_replica"] = model.requests_per_replica
    return {
        "aliases": model.aliases or None,
        "replicas": model.min_replicas if model.min_replicas == model.max_replicas else scaling,
        "priority": model.priority or None,
        "node_selector": dict(model.node_selector),
        "adapters": {name: adapter.source for name, adapter in model.adapters.items()},
        "kind": model.kind,
        "checks": {str(number): encode(check) for number, check in enumerate(model.checks, 1)},
        "rollout.soak": duration(model.soak) if model.soak else None,
        "spread": "node" if model.spread else None,
        "fallback": model.fallback or None,
        "profiles": {profile.name: _profile(profile) for profile in model.profiles},
    }


def _profile(profile: Profile) -> dict[str, Any]:
    return {
        **launch_settings(profile, _NO_NODE),
        "priority": profile.priority or None,
        "gpu": profile.need and encode(profile.need),
        "start_timeout": profile.start_timeout and duration(profile.start_timeout),
    }


def _job(job: Job) -> dict[str, Any]:
    """`run` stands for all that decides the job's result."""
    shown = ("run", "model", "max_loss", "serve", "suspend", "node", "share_mib", "resources", "gang_timeout")
    placed = ("need", "node_selector", "priority", "timeout", "checkpoint_steps", "checkpoint_seconds")
    data = encode(replace(job, files={}, first_reading=None))
    return {key: value for key, value in data.items() if key in (*shown, *placed, "labels", "annotations")}
