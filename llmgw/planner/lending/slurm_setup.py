"""Gives each machine its role in the Slurm that llmgw manages, and again whenever that role or its files change."""

from collections.abc import Mapping

from llmgw.model.digest import digest
from llmgw.model.plan import Wait, Why
from llmgw.model.slurm import SeenSlurm, Setup, Slurm
from llmgw.model.steps.slurm import SlurmConfigure
from llmgw.model.text import clock, count, some
from llmgw.planner.builder import Ids, PlanBuilder
from llmgw.planner.lending import slurm_files
from llmgw.planner.lending.lend_state import JOINING_TAKES, NOT_REPORTED, RETRY_AFTER
from llmgw.planner.state.hosts import Host
from llmgw.protocol.slurm import release

_NO_SETUP = Setup()


def _seen(host: Host) -> SeenSlurm:
    return host.seen.slurm or NOT_REPORTED


def _setup(host: Host) -> Setup:
    return _seen(host).setup or _NO_SETUP


def containers_state(slurm: Slurm, host_named: Mapping[str, Host]) -> str:
    """Whether Slurm can run containers, as of the snapshot."""
    if not slurm.containers:
        return "off"
    head = host_named.get(slurm.controller or "")
    return "on" if head and _setup(head).plugstack else "installing"


def set_up_slurm(
    slurm: Slurm,
    cluster: str,
    shared_path: str | None,
    has_images: bool,
    max_backoff: float,
    host_named: Mapping[str, Host],
    now: float,
    builder: PlanBuilder,
) -> None:
    if slurm.managed:
        _SlurmSetup(
            slurm, cluster, shared_path, has_images, min(RETRY_AFTER, max_backoff), host_named, now, builder
        ).plan()


class _SlurmSetup:
    def __init__(
        self,
        slurm: Slurm,
        cluster: str,
        shared_path: str | None,
        has_images: bool,
        retry_after: float,
        host_named: Mapping[str, Host],
        now: float,
        builder: PlanBuilder,
    ) -> None:
        self._slurm, self._cluster, self._shared_path, self._retry_after = slurm, cluster, shared_path, retry_after
        self._host_named, self._now, self._builder = host_named, now, builder
        # The guards that earlier releases installed know no containers or single GPUs, so the first use renews them.
        self._guard = ["containers"] * has_images + ["gpus"] * bool(slurm.lends_gpus)
        self._head = host_named.get(slurm.controller or "")  # the machine that is to run slurmctld
        hosts = host_named.values()
        self._machines = [host for host in hosts if host is self._head or host.name in slurm.nodes]
        self._former = [host for host in hosts if host.name not in slurm.nodes and _setup(host).slurmd]
        self._former_heads = [host for host in hosts if host is not self._head and _setup(host).controller]
        # The machine whose munge key the others get.
        candidates = (self._head, *self._machines, *self._former_heads, *self._former)
        self._key_source = next(
            (host for host in candidates if host and host.seen.reachable and _setup(host).key), None
        )

    def plan(self) -> None:
        if self._head and self._machines:
            if self._may_move(self._head) and self._knows_key(self._head):
                self._set_up(self._head)
            return
        done = {host: self._retire(host) for host in self._former if host not in self._former_heads}
        for head in self._former_heads:
            if all(done.values()) and (head not in self._former or self._is_empty(head)):
                self._configure(head, "Slurm is turned off", tuple(id for ids in done.values() for id in ids))

    def _set_up(self, head: Host) -> None:
        self._warn_of_digests()
        retired = {host.name: self._retire(host) for host in self._former if host is not head}
        stopped = tuple(
            id
            for old in self._former_heads
            if old.name not in retired and old.name not in self._slurm.nodes
            for id in self._configure(old, f"slurmctld moves to {head.name}")
        )
        slurmd = head.name in self._slurm.nodes or (head in self._former and not self._is_empty(head))
        leaving = {name for name, steps in retired.items() if steps} | ({head.name} if not slurmd else set())
        files = self._files(head, leaving)
        after = (*stopped, *(id for ids in retired.values() for id in ids))
        first = self._configure(head, None, after, slurmd=slurmd, files=files)
        up = head.seen.reachable and (first or (_setup(head).controller and _setup(head).digest))
        for host in self._machines:
            if up and host is not head:
                self._configure(host, None, first, slurmd=True)
        for host in self._machines:
            if host.seen.reachable and host.name in self._slurm.nodes and not _seen(host).hardware:
                reason = "it enters slurm.conf once it has reported its hardware"
                self._wait(host, Why.NO_HARDWARE, reason + ("" if up else f", and {head.name} runs slurmctld"))
            self._check_version(host, head)

    def _check_version(self, host: Host, head: Host) -> None:
        """slurmctld talks to no later release, and to only two earlier ones, or three from 24.11 on."""
        own, heads = _seen(host).version, _seen(head).version
        if not (own and heads and host.seen.reachable) or _seen(host).state or release(own) == release(heads):
            return
        if release(own) > release(heads):
            why = f"its Slurm {own} is newer than the {heads} on {head.name}, so it cannot join; upgrade {head.name}"
        else:
            why = f"it has not joined, and its Slurm {own} may be too old for the {heads} on {head.name}; upgrade it"
        self._wait(host, Why.SLURM_VERSION, why)

    def _files(self, head: Host, leaving: set[str]) -> dict[str, str]:
        """A node keeps its lines while it has jobs, or may have: Slurm kills the jobs of a node that leaves."""
        queue, hosts = _seen(head).queue, self._host_named
        busy, listed = set(queue.busy if queue else ()), slurm_files.by_node(_setup(head).listed)
        nodes = {}
        for name, lines in listed.items():
            host = hosts.get(name)
            if name in self._slurm.nodes or (host in self._former and name not in leaving):
                nodes[name] = lines
            elif name in busy:
                nodes[name] = lines
                self._builder.warnings.append(
                    f"{name} stays in slurm.conf while it runs jobs; to empty it, keep it in cluster.yaml until it is "
                    "out of slurm.nodes"
                )
        for host in map(hosts.__getitem__, self._slurm.nodes):
            settled = host.name in nodes and (host.name in busy or _seen(host).jobs or not host.seen.reachable)
            if not settled and (lines := slurm_files.node_lines(host.node, host.seen)):
                nodes[host.name] = lines
        where = f"{_seen(head).hostname or head.name}({head.seen.address_of(head.node)})"
        files = slurm_files.controller_files(self._cluster, self._slurm, where, nodes)
        everywhere = all(_seen(host).containers for host in self._machines)
        if self._slurm.containers and (everywhere or _setup(head).plugstack):
            files["plugstack.conf"] = slurm_files.PLUGSTACK
        return files

    def _is_empty(self, host: Host) -> bool:
        """Whether no Slurm job runs there. This plan has drained it, if that is needed to keep it so."""
        in_slurm = _seen(host).node_state
        return host.seen.reachable and in_slurm.known and not (in_slurm.busy or in_slurm.sharing)

    def _retire(self, host: Host) -> Ids:
        reason = "it is no longer in slurm.nodes" if self._head else "Slurm is turned off"
        return self._configure(host, reason) if self._is_empty(host) else ()

    def _may_move(self, head: Host) -> bool:
        hosts = self._host_named
        known = {_setup(host).head for host in (*self._machines, *self._former) if _setup(host).slurmd}
        for name in sorted({*filter(None, known), *(old.name for old in self._former_heads)} - {head.name}):
            old = hosts.get(name)
            answers = old is not None and old.seen.reachable
            queue = _seen(old).queue if old and answers else None
            empty = (queue and not queue.jobs) or (old and answers and not _setup(old).controller)
            if not empty and name != self._slurm.abandon_queue_of and not _setup(head).controller:
                holds = f"holds {count(queue.jobs, 'job')}" if queue else "cannot be asked for its jobs"
                reason = (
                    f"slurmctld stays on {name}, whose queue {holds} and would not move with it; "
                    f"let it empty, or set slurm.abandon_queue_of: {name}"
                )
                self._wait(head, Why.SLURM_QUEUE, reason)
                return False
        return True

    def _knows_key(self, head: Host) -> bool:
        unreachable = [
            host.name for host in self._machines if not (host.seen.reachable and host.seen.slurm is not None)
        ]
        if not self._key_source and unreachable:
            reason = f"Slurm is set up once {some(unreachable)} can say whether there is a munge key already"
            self._wait(head, Why.SLURM_KEY, reason)
        return bool(self._key_source or not unreachable)

    def _configure(
        self, host: Host, reason: str | None, after: Ids = (), slurmd: bool = False, files: dict[str, str] | None = None
    ) -> Ids:
        """Only the head gets `files`. With neither those nor slurmd, the machine stops its daemons."""
        head = self._head if slurmd or files else None
        source = head and self._key_source
        containers = head and self._slurm.containers
        server = head and f"{head.seen.address_of(head.node)}:{slurm_files.PORT}"
        part = digest([slurmd, server, files, containers, containers and self._shared_path, *self._guard * slurmd])
        had, failed = _setup(host), _seen(host).failed
        rekeyed = bool(source and had.key != _setup(source).key)
        if not host.seen.reachable or (had.digest == part and not rekeyed):
            return ()
        if failed and failed.digest == part:
            again = failed.at + self._retry_after
            if self._now < again:
                why = f"setting up Slurm failed ({failed.message}); tried again at {clock(again)}"
                self._builder.waiting.append(Wait("node", host.name, Why.BACKOFF, why, again))
                return ()
        step = self._builder.add(
            SlurmConfigure,
            (*after, *(self._builder.gates.get(host, ()) if not slurmd else ())),
            node=host.name,
            reason=reason or _reason(had, bool(files), slurmd, rekeyed),
            controller=bool(files),
            slurmd=slurmd,
            containers=bool(containers),
            conf_server=server,
            files=files or {},
            head=head and head.name,
            key_from=source.name if source else head.name if head and host is not head else None,
            digest=part,
        )
        return (step,)

    def _warn_of_digests(self) -> None:
        containers = self._slurm.containers
        if not containers:
            return
        for name in "enroot", "pyxis":
            if not getattr(containers, name).sha256 and not all(_seen(host).containers for host in self._machines):
                self._builder.warnings.append(f"{name} will not be installed until `llmgw lock` has pinned it")

    def _wait(self, host: Host, code: Why, reason: str) -> None:
        began = _setup(host).at
        until = began + JOINING_TAKES if began and self._now < began + JOINING_TAKES else None
        self._builder.waiting.append(Wait("node", host.name, code, reason, until if code is Why.NO_HARDWARE else None))


def _reason(had: Setup, controller: bool, slurmd: bool, rekeyed: bool) -> str:
    part = " and ".join(name for name, runs in (("slurmctld", controller), ("slurmd", slurmd)) if runs)
    if (had.controller, had.slurmd) != (controller, slurmd):
        return f"it is to run {part}"
    if not had.digest:
        return f"it has lost a part of its setup as {part}"
    return (
        "its munge key is not the others'" if rekeyed else "its files changed" if controller else "its settings changed"
    )
