"""The doctor's checks of one node: SSH, clock, GPUs, disk, logind, sudo and access to weights."""

import time
from collections.abc import Callable, Iterator, Mapping

from llmgw.agent.prepare.hub import Hub
from llmgw.agent.web import Web
from llmgw.control.doctor.containers import container_findings, runtimes_to_try
from llmgw.control.doctor.findings import Finding, Level, finding
from llmgw.control.doctor.slurm import slurm_findings, uses_cgroups
from llmgw.control.doctor.trials import try_engines
from llmgw.control.downloads import env_of_repo, for_node, on_controller, plain
from llmgw.control.fleet.session import NodeSession
from llmgw.control.launch import weights_settings
from llmgw.control.secrets import MissingSecret, reveal_all
from llmgw.model.desired import Desired, Node, Profile
from llmgw.model.errors import LlmgwError
from llmgw.model.snapshot import SeenNode
from llmgw.model.source import hub_source
from llmgw.model.text import count, some
from llmgw.planner.state.drivers import Drivers
from llmgw.protocol.agent import Agent
from llmgw.protocol.doctor import Examination, Findings, HubRepo
from llmgw.protocol.downloads import with_both_cases
from llmgw.protocol.errors import ErrorKind, Failure, Refusal
from llmgw.transport.dial import Dialer
from llmgw.transport.pipe import Unreachable

LOW_DISK, NO_DISK = 20e9, 2e9  # vLLM's environment alone takes most of LOW_DISK
SKEW = 2.0
MAX_SOURCES = 20  # how many hub sources each node tests

# For a node that cannot be reached: the check that failed, and the fix unless the error brings its own.
_OWN_WORKDIR = "set workdir to a folder that the SSH user can write, and that no other node of this cluster has"
_BY_KIND = {
    ErrorKind.CONNECTION: (
        "ssh",
        "make `ssh {host}` work from here: see that it is up, and check its host, ssh.port and ~/.ssh/config",
    ),
    ErrorKind.HOST_KEY: ("host key", "give it a new host key"),
    ErrorKind.LOGIN: (
        "ssh",
        "put your public key on it, as with `ssh-copy-id {host}`, or set ssh.user and ssh.identity_file",
    ),
    ErrorKind.PYTHON: ("python", "install Python 3.9 or later there, or name one with `python`"),
    ErrorKind.WORKDIR: ("workdir", _OWN_WORKDIR),
    ErrorKind.RIVAL: ("workdir", _OWN_WORKDIR),
}


def examine(
    desired: Desired,
    session: NodeSession,
    seen: SeenNode,
    dialer: Dialer,
    on_trial_progress: Callable[[str], None] | None = None,
) -> list[Finding]:
    """If `on_trial_progress` is given, it also tries each engine that the node would run."""
    if not session.reachable:
        return [_unreachable(session)]
    findings = [
        Finding(
            "ssh",
            Level.OK,
            "it is this machine" if session.node.local else "the host key is known, and the login works",
        )
    ]
    try:
        findings += _check_reachable_node(desired, session, seen, dialer)
        if on_trial_progress:
            findings += try_engines(desired, session, seen, on_trial_progress)
    except MissingSecret as error:
        findings.append(
            Finding("secrets", Level.PROBLEM, str(error), "give this controller the secret, and run doctor again")
        )
    except LlmgwError as error:
        findings.append(Finding("agent", Level.PROBLEM, str(error), "run doctor again, or raise ssh.timeout"))
    return findings


def _unreachable(session: NodeSession) -> Finding:
    error, host = session.error, session.node.host
    check, usual_fix = _BY_KIND.get(error.kind, _BY_KIND[ErrorKind.CONNECTION])
    return Finding(check, Level.PROBLEM, error.cause, error.fix or usual_fix.format(host=host))


def _tunnel(cluster: str, node: Node, dialer: Dialer) -> Finding:
    try:
        dialer.dial_tunnel(cluster, node).close()
    except Unreachable as error:
        fix = "let the SSH user log in more than once at a time, or set gateway.direct"
        level = Level.WARNING if node.direct else Level.PROBLEM
        return Finding("forwarding", level, f"a gateway cannot open its tunnel, a second connection: {error}", fix)
    return Finding("forwarding", Level.OK, "a gateway can open its tunnel")


def _check_reachable_node(desired: Desired, session: NodeSession, seen: SeenNode, dialer: Dialer) -> Iterator[Finding]:
    node, link = session.node, session.require_link()
    sent = time.time()
    report = session.ask_for_report(link).result()
    skew = report["now"] - report["clock_ahead"] - (sent + time.time()) / 2
    beyond = abs(skew) - (time.time() - sent) / 2
    ahead = f"its clock is {abs(skew):.0f}s {'ahead of' if skew > 0 else 'behind'} this controller's"
    yield finding(
        "clock",
        beyond > SKEW,
        "it agrees with this controller's",
        ahead,
        "run NTP on both, as with `timedatectl set-ntp true`",
        Level.WARNING,
    )
    if not node.local:
        yield _tunnel(desired.name, node, dialer)
    yield from _gpus(desired, session, seen)
    models = [model for model in desired.models if node.matches(model.node_selector)]
    profiles = [profile for model in models for profile in model.profiles if seen.gpus or not profile.need]
    request = _examination(desired, profiles, session, seen)
    relayed = {source: hub for source, hub in request["sources"].items() if hub and node.weights.by_controller}
    own = {source: hub for source, hub in request["sources"].items() if source not in relayed}
    [facts] = link.submit(Agent.examine, request={**request, "sources": own}).chunks()
    facts["unreached"] = {**facts["unreached"], **dict(_unreached_from_here(desired, node, relayed))}
    yield Finding("python", Level.OK, facts["python"])
    yield from _machine(desired.shared_path, request, facts)
    yield from container_findings(profiles, node, seen, facts["runtimes"])
    yield from _weights(request, facts)


def _gpus(desired: Desired, session: NodeSession, seen: SeenNode) -> Iterator[Finding]:
    drivers, node = Drivers(desired.models), session.node
    gpus = [gpu for gpu in seen.gpus if not node.excludes(gpu.index, gpu.uuid)]
    unfit = sorted({reason for gpu in gpus for _, reason in drivers.unfit(node, seen, gpu)})
    if seen.driver_error:
        yield Finding(
            "driver",
            Level.PROBLEM,
            seen.driver_error,
            "see that `nvidia-smi` works there, and reboot after an update of the driver; "
            "if it is only slow, run `nvidia-smi -pm 1` there or raise ssh.timeout",
        )
    if seconds := session.report.get("driver_seconds"):
        slow = f"it took {seconds}s to come up, as it does without persistence mode"
        yield Finding(
            "driver", Level.WARNING, slow, "run nvidia-persistenced there, or `nvidia-smi -pm 1` at each boot"
        )
    for reason in unfit:
        yield Finding("driver", Level.PROBLEM, reason.cause, reason.fix)
    for gpu in (gpu for gpu in gpus if gpu.error):
        fix = f"turn MIG off or see to the GPU, or list {gpu.index} under gpus.exclude"
        yield Finding("driver", Level.PROBLEM, f"GPU {gpu.index}: {gpu.error}", fix)
    if not (seen.driver_error or unfit or any(gpu.error for gpu in gpus)):
        yield Finding(
            "driver",
            Level.OK,
            f"{count(len(gpus), 'GPU')}, CUDA {seen.cuda}"
            if seen.cuda
            else "it has no NVIDIA driver, and serves on its CPUs",
        )


def _examination(desired: Desired, profiles: list[Profile], session: NodeSession, seen: SeenNode) -> Examination:
    """The request for the node's own checks. `profiles` are those that could be placed there."""
    node, slurm = session.node, desired.slurm
    copies = [profile.settings_on(node) for profile in profiles]
    sources = {source for profile in profiles for source in profile.sources} - set(seen.weights)
    sources |= {job.base for job in desired.jobs if job.base and job.node in (None, node.name)} - set(seen.weights)
    hubs = sorted(source for source in sources if hub_source(source))
    asked = sources.difference(hubs[MAX_SOURCES:])
    own = {name: value for profile in profiles for name, value in profile.env.items() if name.startswith("HF_")}
    env = for_node(node, {**own, **node.env, **with_both_cases(node.download_env)})
    return {
        "sources": {source: _hub_repo(source) for source in sorted(asked)},
        "programs": sorted(
            {copy.command[0] for copy in copies if copy.command and not (copy.image or copy.is_installed)}
        ),
        "runtimes": runtimes_to_try(profiles, node, seen),
        "env": plain(env),
        "secrets": reveal_all(env, desired.root),
        "weights": weights_settings(session.node),
        "run_as": node.run_as,
        "shared_path": desired.shared_path,
        "cgroups": bool(slurm and slurm.managed and node.name in slurm.nodes and uses_cgroups(slurm)),
        "slurm": bool(slurm and slurm.managed and (node.name in slurm.nodes or node.name == slurm.controller)),
        "site": session.slurm if slurm and (not slurm.managed or (seen.slurm and seen.slurm.state)) else {},
    }


def _unreached_from_here(desired: Desired, node: Node, sources: Mapping[str, HubRepo]) -> Iterator[tuple[str, Failure]]:
    for source, hub in sources.items():
        env = on_controller(desired, node, env_of_repo(desired, hub["repo"]))
        try:
            Hub(env, Web(env, patient=False)).check_access(hub["repo"], hub["revision"])
        except Refusal as refusal:
            yield source, {**refusal.failure(), "cause": f"from this controller, which fetches for it, {refusal.cause}"}


def _hub_repo(source: str) -> HubRepo | None:
    hub = hub_source(source)
    return {"repo": hub.repo, "revision": hub.revision} if hub else None


def _machine(shared_path: str | None, request: Examination, facts: Findings) -> Iterator[Finding]:
    user, (folder, free) = facts["user"], min(facts["free_bytes"].items(), key=lambda item: item[1])
    message = f"{folder} has {free / 1e9:.1f} GB free"
    fix = "free some, or point workdir or weights.path at a larger disk"
    yield finding("disk", free < LOW_DISK, message, message, fix, Level.PROBLEM if free < NO_DISK else Level.WARNING)
    fix = f"add KillExcludeUsers={user} under [Login] in /etc/systemd/logind.conf, and restart systemd-logind"
    yield finding(
        "logind",
        facts["kills_at_logout"],
        "engines outlive the SSH session",
        "it would kill the engines when the SSH session ends",
        fix,
    )
    yield from slurm_findings(request, facts)
    if why := facts["run_as"]:
        fix = why["fix"] or "make that user and log in as root, or take run_as out"
        yield Finding("run_as", Level.PROBLEM, why["cause"], fix)
    elif request["run_as"]:
        yield Finding("run_as", Level.OK, f"{request['run_as']} can run engines")
    if request["programs"]:
        fix = "install it there; for a built-in engine you can also take its command out, and llmgw installs one"
        yield finding(
            "engines", facts["missing"], "their commands are there", f"{some(facts['missing'])} cannot be run", fix
        )
    if path := shared_path:
        yield finding(
            "shared_path",
            not facts["shared"],
            f"{path} can be written",
            f"{user} cannot write {path}",
            "mount it there, for that user to write",
        )


def _weights(request: Examination, facts: Findings) -> Iterator[Finding]:
    for source, why in facts["unreached"].items():
        usual = "set HTTPS_PROXY, SSL_CERT_FILE or HF_ENDPOINT under download_env, or let it through the firewall; "
        usual += "a node with no internet needs weights.fetch: controller"
        message = why["cause"] if why["fix"] else f"{source}: {why['cause']}"  # a cause with a fix names its source
        yield Finding("weights", Level.PROBLEM, message, why["fix"] or usual)
    if not facts["unreached"]:
        asked = len(request["sources"])
        yield Finding(
            "weights",
            Level.OK,
            f"it reaches the {count(asked, 'source')} asked for" if asked else "it needs none that it lacks",
        )
