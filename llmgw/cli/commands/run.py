import os
import signal
import sys
import threading
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from llmgw.cli import options
from llmgw.control.fleet.connections import Fleet
from llmgw.control.fleet.usage import UsageStore
from llmgw.control.loop.controller import Controller
from llmgw.control.loop.endpoint import Endpoint
from llmgw.control.loop.gateway_process import GatewayProcess
from llmgw.control.loop.monitor import Monitor, log, log_as_json
from llmgw.control.loop.notifier import Notifier
from llmgw.control.loop.poller import ConfigPoller
from llmgw.control.loop.publish import BRANCH, Publisher
from llmgw.model.desired import Desired
from llmgw.model.errors import LlmgwError

EXAMPLE = "llmgw run -C git@example.org:ops/fleet.git --interval 30s"
DEFAULT_LISTEN = ("127.0.0.1", 9180)
STUCK_AFTER = 120.0
GIVE_UP_LEASE_AFTER = 600.0  # a pass that takes longer is stuck, and a standby should take over
_TICK = 0.5


def configure(parser: ArgumentParser) -> None:
    options.add_source(parser)
    parser.add_argument("--interval", type=options.duration, default=30, help="how often to fetch (default: 30s)")
    parser.add_argument(
        "--allow-mass-stop", action="store_true", help="apply a commit without approval, however many models it stops"
    )
    parser.add_argument(
        "--listen",
        metavar="HOST:PORT",
        type=options.address,
        help="for /metrics, /healthz and /webhook (default: 127.0.0.1:9180)",
    )
    parser.add_argument("--no-gateway", action="store_true", help="do not run `llmgw gateway` beside the controller")
    parser.add_argument("--publish-file", metavar="FILE", type=Path, help="keep the latest snapshot in this file")
    parser.add_argument(
        "--publish-branch", action="store_true", help=f"push the latest snapshot to the branch {BRANCH}"
    )


def run(args: Namespace) -> None:
    origin = options.origin(args)
    if not origin.is_git:
        origin.folders()
        if args.publish_branch:
            raise LlmgwError("--publish-branch needs -C to be a git URL")
    if args.ref == BRANCH:
        raise LlmgwError(f"{BRANCH} is the branch for snapshots, and holds no config")
    log_as_json()
    poller = ConfigPoller(origin, options.git_cache(), args.interval)
    # Taken out of the environment, which a local node's engines inherit.
    url, secret = os.environ.pop("LLMGW_NOTIFY_URL", ""), os.environ.pop("LLMGW_WEBHOOK_SECRET", "")
    monitor = Monitor(Notifier(url) if url else None)
    if args.publish_file or args.publish_branch:
        poller.after_fetch = Publisher(
            monitor, args.publish_file, poller.mirror if args.publish_branch else None
        ).publish
    gateway = None if args.no_gateway else GatewayProcess(origin, ["--interval", f"{args.interval:.3f}"])
    service = _Service(poller, monitor, args.allow_mass_stop, gateway)
    try:
        endpoint = Endpoint(args.listen or DEFAULT_LISTEN, monitor, service.healthy, poller.wake, secret)
        monitor.event("listening", f"listening on port {endpoint.server_port}", port=endpoint.server_port)
    except OSError as error:
        if args.listen:
            raise LlmgwError(f"--listen {args.listen[0]}:{args.listen[1]}: {error.strerror}") from None
        log.warning(
            "no metrics and no webhook: port %s is not available (%s); set --listen", DEFAULT_LISTEN[1], error.strerror
        )
    service.serve()


class _Service:
    def __init__(
        self, poller: ConfigPoller, monitor: Monitor, allow_mass_stop: bool, gateway: GatewayProcess | None
    ) -> None:
        self._gateway = gateway
        self._poller, self._monitor, self._allow_mass_stop = poller, monitor, allow_mass_stop
        self._stopping = False
        self._last_pass_at = time.monotonic()

    def healthy(self) -> bool:
        return time.monotonic() < self._last_pass_at + STUCK_AFTER

    def serve(self) -> None:
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: setattr(self, "_stopping", True))
        if desired := self._initial_config():
            self._monitor.watch(desired.name)
            fleet = Fleet(desired, watch=True)
            self._poller.on_change = fleet.changed.set
            controller = Controller(self._poller, fleet, desired, self._monitor, allow_mass_stop=self._allow_mass_stop)
            fleet.is_making_progress = lambda: time.monotonic() < self._last_pass_at + GIVE_UP_LEASE_AFTER
            sys.setswitchinterval(0.001)  # the heartbeat's thread gives way to a long plan once for every node
            fleet.__enter__()
            gpu_hours, usage = self._monitor.gpu_hours, UsageStore(fleet, patience=1)
            while not self._stopping:
                fleet.changed.clear()
                try:
                    if self._gateway:
                        self._gateway.ensure_running()
                    controller.turn()
                    gpu_hours.write(usage)
                    self._last_pass_at = time.monotonic()
                except Exception:
                    log.exception("a pass of the controller failed; it releases the fleet and tries again")
                    controller.close()
                    time.sleep(5)
                    controller.due_at = 0
                fleet.changed.wait(min(_TICK, max(0.01, controller.due_at - time.monotonic())))
            gpu_hours.pause()
            gpu_hours.write(usage, now=True)
            controller.close()
            fleet.__exit__()
            if self._gateway:
                self._gateway.end()
        self._monitor.event("stopped", "stopped; the engines go on serving")

    def _initial_config(self) -> Desired | None:
        """Any config that lists the nodes. The target revision is chosen once the cluster state has been read."""
        poller, fetched = self._poller, threading.Event()
        poller.on_change = fetched.set
        found = poller.last_good()
        poller.start()
        while not found and not self._stopping:
            self._last_pass_at = time.monotonic()
            if fetched.wait(_TICK):
                fetched.clear()
                found = poller.tip.desired or poller.nearest_cluster()
                if not found:
                    self._monitor.has_no_config(str(poller.tip.fetch_error or poller.tip.fault))
        return found
