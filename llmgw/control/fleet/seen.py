"""Turns a node's report into its part of a snapshot. Times move from the node's clock to the controller's."""

from collections.abc import Iterable

from llmgw.control.fleet.session import NodeSession
from llmgw.model.codec import decode
from llmgw.model.slurm import Attempt, Queue, SeenSlurm, Setup, SlurmGpus
from llmgw.model.snapshot import Baseline, Cause, SeenGpu, SeenNode, SeenReplica, State
from llmgw.model.source import pinned_sources
from llmgw.model.training import Progress, SeenTrainer, Stage
from llmgw.protocol.readiness import Proof
from llmgw.protocol.report import GpuView, ReplicaView, TrainerView, TrainingProgress
from llmgw.protocol.slurm import FailedAttempt, SetupView, SlurmReport

_NO_PROOF: Proof = {"kind": None, "sensible": False, "warning": ""}
_NOT_IN_A_SNAPSHOT = dict.fromkeys(("sequence", "now", "lease", "state_stamp"))


class SeenNodes:
    """Between two snapshots few nodes change, so only their reports are read again."""

    def __init__(self) -> None:
        self._known: set[str] = set()
        self._read: dict[NodeSession, tuple[object, SeenNode]] = {}  # each node, and all that it was made from

    def of(self, sessions: Iterable[NodeSession], known: set[str]) -> list[SeenNode]:
        """Without `last_seen`."""
        earlier = self._read if known == self._known else {}
        self._known, self._read = known, {}
        for session in sessions:
            inputs = {**session.report, **_NOT_IN_A_SNAPSHOT}, session.clock.skew, session.link
            read = earlier.get(session)
            self._read[session] = read if read and read[0] == inputs else (inputs, seen_node(session, None, known))
        return [node for _, node in self._read.values()]


def seen_node(session: NodeSession, now: float | None, known: set[str]) -> SeenNode:
    """`known` has the node keys of all the nodes that the cluster has or had."""
    report, skew = session.report, session.clock.skew
    # A launch that only downloads for a later start holds no GPU, so it counts only if it has failed.
    views = [view for view in report["replicas"] if not view["prepare_only"] or view["state"] == "failed"]
    replicas = [_replica(view, skew) for view in views]
    return SeenNode(
        name=session.name,
        last_seen=now,
        cpus=report["cpus"],
        memory_mib=report["memory_mib"],
        gpus=tuple(map(seen_gpu, report["gpus"])),
        replicas=tuple(replica for replica in replicas if replica.state is not State.STOPPED),
        standby=tuple(replica for replica in replicas if replica.state is State.STOPPED),
        weights=tuple(sorted(report["weights"])),
        pinned_weights=tuple(sorted(pinned_sources(report["weights"]).difference(report["weights"]))),
        strays=tuple(sorted({user for key, user in report["neighbours"].items() if key not in known})),
        damaged=tuple(report["damaged"]),
        arch=report["arch"],
        cuda=report["cuda"],
        driver_error=report["driver_error"],
        container_runtimes=tuple(report["container_runtimes"]),
        draining_since=_time(report["draining_since"], skew),
        address=session.link.address if session.link and session.link.address != session.node.host else None,
        trainers=tuple(_trainer(view, skew) for view in report["trainers"]),
        artifacts=tuple(report["artifacts"]),
        slurm=_slurm(report["slurm"], skew, report["clock_ahead"]) if report["slurm"] else None,
    )


def _time(at: float | None, skew: float) -> float | None:
    return None if at is None else round(at + skew, 3)


def seen_gpu(view: GpuView) -> SeenGpu:
    return SeenGpu(
        index=view["index"],
        uuid=view["uuid"],
        name=view["name"],
        memory_mib=view["memory_mib"],
        foreign_mib=view["foreign_mib"],
        compute_capability=view["compute_capability"],
        error=view["error"],
        minor=view["minor"],
        foreign_processes=tuple(view["foreign_processes"]),
    )


def _replica(view: ReplicaView, skew: float) -> SeenReplica:
    proof = view["proof"] or _NO_PROOF
    return SeenReplica(
        id=view["id"],
        model=view["model"],
        profile=view["profile"],
        pid=view["pid"],
        message=view["message"],
        digest=view["digest"],
        definition=view["definition"],
        share_mib=view["share_mib"],
        rank=view["rank"],
        parts=view["parts"],
        port=view["port"],
        attempt=view["attempt"],
        crashes=view["crashes"],
        replaces=view["replaces"],
        restored=view["restored"],
        adapters=view["adapters"],
        lora_rank=view["lora_rank"],
        ranks=view["ranks"],
        gated=view["gated"],
        orphan=view["orphan"],
        generation=view["generation"],
        version=view["version"],
        soak=view["soak"],
        baseline=decode(Baseline, view["baseline"]) if view["baseline"] and view["ready_at"] is None else None,
        kind=proof["kind"],
        sensible=proof["sensible"],
        warning=proof["warning"],
        gpus=tuple(view["gpus"]),
        state=State(view["state"]),
        cause=Cause(view["cause"] or "engine"),
        since=_time(view["since"], skew),
        started_at=_time(view["started_at"], skew),
        ready_at=_time(view["ready_at"], skew),
        refused=_attempt(view["refused"], skew),
    )


def _attempt(view: FailedAttempt | None, skew: float) -> Attempt | None:
    return Attempt(view["digest"], round(view["at"] + skew, 3), view["message"]) if view else None


def _trainer(view: TrainerView, skew: float) -> SeenTrainer:
    return SeenTrainer(
        id=view["id"],
        job=view["job"],
        run=view["run"],
        attempt=view["attempt"],
        turn=view["turn"],
        role=view["role"],
        rank=view["rank"],
        share_mib=view["share_mib"],
        pid=view["pid"],
        message=view["message"],
        state=Stage(view["state"]),
        nodes=tuple(view["nodes"]),
        gpus=tuple(view["gpus"]),
        since=_time(view["since"], skew),
        training=_progress(view["training"]) if view["training"] else None,
        by_node=view["cause"] == "node",
    )


def _progress(view: TrainingProgress) -> Progress:
    return Progress(
        step=view.get("step", 0),
        steps=view.get("steps", 0),
        loss=view.get("loss"),
        held_out_loss=view.get("held_out_loss"),
        peak_mib=view.get("peak_mib"),
        examples=view.get("examples"),
        tokens=view.get("tokens"),
        trained_tokens=view.get("trained_tokens"),
        curve=tuple(map(tuple, view.get("curve", ()))),
    )


def _slurm(view: SlurmReport, skew: float, clock_ahead: float) -> SeenSlurm:
    return SeenSlurm(
        hardware=view.get("hardware"),
        hostname=view.get("hostname"),
        state=view.get("state"),
        reason=view.get("reason"),
        jobs=view.get("jobs"),
        containers=view.get("containers"),
        error=view.get("error"),
        setup=_setup(view["setup"], skew) if "setup" in view else None,
        failed=_attempt(view.get("failed"), skew),
        queue=decode(Queue, view["queue"]) if "queue" in view else None,
        drained=bool(view.get("drained")),
        jobs_end=_time(view.get("jobs_end"), skew + clock_ahead),  # Slurm goes by the wall clock
        offered_at=_time(view.get("offered_at"), skew),
        reclaimed_at=_time(view.get("reclaimed_at"), skew),
        requeued_at=_time(view.get("requeued_at"), skew),
        reserved_from=_time(view.get("reserved_from"), skew=0),  # it is the controller's own time
        fenced=bool(view.get("fenced")),
        version=view.get("version"),
        warnings=tuple(view.get("warnings", ())),
        queue_error=view.get("queue_error"),
        sharing=bool(view.get("sharing")),
        gpus=decode(SlurmGpus, view["gpus"]) if "gpus" in view else None,
        acquiring_at=_time(view.get("acquiring_at"), skew),
        short_since=_time(view.get("short_since"), skew),
        preempted=tuple(view.get("preempted") or ()),
        hold_failed=_attempt(view.get("hold_failed"), skew),
    )


def _setup(view: SetupView, skew: float) -> Setup:
    return Setup(
        digest=view["digest"],
        controller=bool(view["controller"]),
        slurmd=bool(view["slurmd"]),
        head=view["head"],
        plugstack=bool(view["plugstack"]),
        key=view["key"],
        listed=tuple(view["listed"]),
        at=_time(view["at"], skew),
    )
