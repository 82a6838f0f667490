"""The operations that an agent offers. The controller calls one as in `link.call(Agent.stop, id=..., grace=...)`.

An operation that returns an iterator sends its items one by one as they come, and has no time-out. Any operation may
fail with a `Refusal`.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Optional, Protocol, TypedDict, Union, get_args, get_origin

from llmgw.protocol.check import Check, Malformed, check_of, fields
from llmgw.protocol.cluster_state import Ages, Entries, Stamps, StateCopy
from llmgw.protocol.doctor import Examination, Findings, TrialUpdate
from llmgw.protocol.launch import (
    AdapterCalls,
    EnginesNeeded,
    JobLaunch,
    ReplicaLaunch,
    StoredReplica,
    TrialLaunch,
    WeightsSettings,
)
from llmgw.protocol.readiness import CheckResult, EngineCheck, Readiness
from llmgw.protocol.report import Holder, Report
from llmgw.protocol.slurm import HoldRequest, SlurmInterest, SlurmSetupRequest
from llmgw.protocol.telemetry import Telemetry
from llmgw.protocol.usage import Sheet

Secrets = Mapping[str, str]  # values by the name of the variable; a node never stores them


class ArtifactFile(TypedDict):
    size: int
    executable: bool
    pieces: Sequence[str]  # the SHA-256 of each piece


Manifest = Mapping[str, ArtifactFile]


class Agent(Protocol):
    # These only read, and need no lease.

    def report(
        self, *, weights: WeightsSettings, slurm: SlurmInterest, env: Mapping[str, str], timeout: float
    ) -> Report:
        """`env` says where to look for container runtimes. `timeout` is how long the controller will wait."""

    def watch(self) -> None:
        """From now on, the agent sends a report whenever something changes."""

    def ping(self, *, renew: bool, reach: Optional[int]) -> None:
        """With `renew`, it also extends this controller's lease, and notes its `reach` in it."""

    def launch(self, *, id: str) -> StoredReplica:
        """The launch that a replica was started with."""

    def logs(self, *, id: str, lines: int, follow: bool) -> Iterator[Sequence[str]]:
        """The last lines of a replica's or a trainer's log. With `follow`, the later ones too."""

    def http(
        self, *, id: str, method: str, path: str, headers: Mapping[str, str], body: str, timeout: float
    ) -> Iterator[Union[int, str]]:
        """Sends a request to a ready replica. Yields the status, then the body in pieces. Bodies are in base64."""

    def discard(self, *, id: str, paths: Sequence[str], stale: Sequence[str]) -> None:
        """Deletes files in a replica's own folder: these, and any that are a day old and begin as one of `stale`."""

    def verify(
        self, *, id: str, request: EngineCheck, addressing: Mapping[str, Any], peer_passed: bool
    ) -> Iterator[bool]:
        """Sends a small request to a replica that a gateway suspects, and yields once whether it passed.

        The node ends an engine that does not answer. It ends one that answers with errors only if `peer_passed`, since
        the request itself might not suit the model.
        """

    def check(self, *, id: str, readiness: Readiness) -> Iterator[CheckResult]:
        """Sends a ready replica what a new one must answer, and changes nothing whatever the results."""

    def withdraw(self, *, id: str, pid: Optional[int], why: str, grace: float) -> None:
        """Fails a replica that is in its soak, once its open requests have ended. Any other is left alone."""

    def examine(self, *, request: Examination) -> Iterator[Findings]:
        """Runs the doctor's checks, and yields once. It is an iterator because it may outlast the time-out."""

    def trial(self, *, launch: TrialLaunch, secrets: Secrets) -> Iterator[TrialUpdate]:
        """Tries or prefetches an engine. It leaves the cluster's records alone, and takes only VRAM that is free."""

    def hold(self, *, ids: Sequence[str], sequence: int) -> None:
        """A gateway names the replicas that it still routes to. Stopping one of them waits for its route to go."""

    def telemetry(self, *, replicas: Sequence[str]) -> Telemetry:
        """The GPUs' load, and the metrics of these replicas' engines."""

    # Usage. A later copy of a sheet replaces an earlier one, so writing needs no lease.

    def usage_index(self, *, since: str) -> Mapping[str, int]:
        """The `sequence` of each sheet from that day on, by its name."""

    def damaged_usage(self, *, since: str) -> Mapping[str, int]:
        """Like `usage_index`, for the copies that were set aside."""

    def read_usage(self, *, names: Sequence[str]) -> Sequence[Sheet]:
        """Leaves out a sheet that is missing or damaged."""

    def write_usage(self, *, sheets: Sequence[Sheet]) -> None:
        """Keeps those that are later than the node's own copies."""

    # The cluster state. Merging needs no lease, since its result does not depend on who merges, or when.

    def read_state(self) -> StateCopy:
        """This node's copy."""

    def merge_state(self, *, entries: Entries, ages: Ages) -> Stamps:
        """Also drops the entries that have expired or are damaged."""

    def discard_state(self, *, stamp: Optional[str]) -> None:
        """Deletes this node's copy, unless it has changed since it had this stamp."""

    # Artifacts, in numbered pieces. An artifact never changes, so copying one needs no lease.

    def artifact_manifest(self, *, item: str) -> Manifest:
        """Refuses if the node does not have the artifact."""

    def artifact_piece(self, *, item: str, name: str, number: int, digest: str) -> str:
        """Returns one piece of a file, in base64. A copy that turns out to be damaged is set aside."""

    def artifact_begin(self, *, item: str, manifest: Manifest) -> Optional[Mapping[str, int]]:
        """By file, the first piece that the node lacks. None: it has the whole artifact."""

    def artifact_put(self, *, item: str, name: str, number: int, piece: str, digest: str) -> None:
        """Refuses a piece that does not have this digest."""

    def artifact_finish(self, *, item: str) -> None:
        """Makes the artifact visible, if all of it has arrived."""

    def artifact_link(self, *, item: str, shared: str) -> bool:
        """Links to the artifact in a shared folder. Says whether the node has it now."""

    # The lease.

    def take_lease(self, *, epoch: int, holder: Holder, ttl: float, outrank: bool) -> Report:
        """With `outrank`, it takes over a live lease that has a lower epoch."""

    def release_lease(self) -> None:
        """Does nothing unless this connection holds the lease."""

    # These change the node, and need the lease. The report that they return shows the change.

    def start(self, *, launch: ReplicaLaunch, secrets: Secrets) -> Report:
        """Returns once the launch is stored. Asking again for a replica that runs changes nothing."""

    def start_job(self, *, launch: JobLaunch, secrets: Secrets) -> Report:
        """Like `start`, for a trainer or an initializer."""

    def release(self, *, id: str) -> Report:
        """Starts a process that is waiting for the rest of its gang, or for the other parts of its replica."""

    def load(self, *, id: str, adapters: Mapping[str, AdapterCalls], checks: Sequence[EngineCheck]) -> Report:
        """Makes a running engine serve exactly these adapters, each once it has passed its `checks`."""

    def stop(self, *, id: str, grace: float, standby: bool) -> Report:
        """Open requests get `grace` seconds to end. With `standby`, the launch is kept for a rollback."""

    def forget(self, *, ids: Sequence[str]) -> Report:
        """Removes the records of processes that have ended, and the inputs of jobs."""

    def drain(self, *, on: bool) -> Report:
        """Starts or clears the node's `drain_grace` clock."""

    def evict(self, *, weights: WeightsSettings) -> Iterator[str]:
        """Deletes unused weights until the cache is within its budget. Yields their names."""

    def uninstall(self, *, needed: EnginesNeeded, budget_bytes: Optional[int]) -> Iterator[str]:
        """Notes what the catalog needs. With a budget, it then deletes engines that nothing needs, and yields them."""

    def slurm_offer(self) -> Report:
        """Marks this node as the pool's next node to lend to Slurm."""

    def slurm_lend(self, *, reserve_from: Optional[float], forget: bool, now: float) -> Report:
        """Lifts llmgw's drain. With `forget`, the node no longer counts as being in Slurm."""

    def slurm_reclaim(self, *, withdraw: bool, fence: bool, now: float) -> Report:
        """Drains the node in Slurm. With `withdraw`, it is no longer offered either. With `fence`, it is reserved."""

    def slurm_requeue(self, *, gpus: Sequence[str]) -> Report:
        """Requeues the Slurm jobs on these GPUs. With none, those on the node, which must be drained."""

    def slurm_acquire(self, *, request: HoldRequest, now: float) -> Report:
        """Submits placeholder jobs for the GPUs, and lifts llmgw's drain."""

    def slurm_settle(self, *, request: HoldRequest) -> Report:
        """Ends the placeholder jobs that are not needed. If those that are needed do not run, it drains and fails."""

    def slurm_configure(self, *, request: SlurmSetupRequest) -> Report:
        """Begins the setup, which goes on in the background."""

    def munge_key(self) -> str:
        """Returns Slurm's munge key, in hex."""


@cache
def arguments_check(operation: str) -> Check:
    """Raises Malformed if there is no such operation."""
    if operation.startswith("_") or operation not in vars(Agent):
        raise Malformed("is no operation")
    kinds = {name: kind for name, kind in getattr(Agent, operation).__annotations__.items() if name != "return"}
    return fields(kinds, kinds)


@cache
def answer_check(operation: str) -> Check:
    """For the operation's result, or for each item if it returns an iterator."""
    kind = getattr(Agent, operation).__annotations__["return"]
    return check_of(get_args(kind)[0] if get_origin(kind) is Iterator else kind)
