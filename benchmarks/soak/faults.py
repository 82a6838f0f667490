"""The faults. Each causes its trouble, waits a while, and undoes whatever llmgw cannot be expected to.

The first controller and the first gateway are never killed, so that a leak in them has the whole run to show.
"""

import shutil
import signal
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

from benchmarks.soak.site import CONTROLLERS, GATEWAYS, KEY, LEASE, NODES, REPLICAS
from llmgw.agent import procs
from tests.support.client import post, talk
from tests.support.faults import DAMAGE, lock_held, records_of
from tests.support.live import kill
from tests.support.tools import descendants, eventually

A_WHILE = 2.5 * LEASE  # also longer than ssh.timeout


@contextmanager
def _frozen(pids):
    def send(number):
        for pid in pids:
            with suppress(ProcessLookupError):
                kill(pid, number)

    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGCONT)


class Faults:
    """Every public method is a fault."""

    def __init__(self, site, rng):
        self._site, self._rng = site, rng
        self.kills = []  # what was killed, and between which two moments

    @contextmanager
    def _killing(self):
        """The caller adds the names of the replicas, nodes and gateways that it kills."""
        began, names = time.monotonic(), []
        yield names
        self.kills += [(name, began, time.monotonic()) for name in names]

    def _replica(self):
        return self._rng.choice(self._site.serving())

    def _until_replaced(self, replica):
        def is_gone():
            time.sleep(1)
            return replica["id"] not in {other["id"] for other in self._site.serving()}

        eventually(is_gone, 90)

    def _commit(self, change):
        """Commits the change and, after a while, its reverse. It is given a copy of the cluster's settings."""
        site, before = self._site, self._site.cluster
        site.cluster = change(before)
        site.push()
        time.sleep(LEASE)
        site.cluster = before
        site.push()

    def killed_engine(self):
        replica = self._replica()
        with self._killing() as names:
            names.append(replica["id"])
            self._site.shell(replica["host"], f"kill -KILL {replica['pid']}")
        self._until_replaced(replica)

    def request_that_crashes_engines(self):
        before = {replica["id"] for replica in self._site.serving()}
        with self._killing() as names:
            post(SimpleNamespace(url=self._site.url(self._rng.choice(GATEWAYS))), talk("crash"), key=KEY)
            names.extend(before - {replica["id"] for replica in self._site.serving()})
        assert 0 < len(names) < REPLICAS, f"one request took down {names}"

    def rebooted_host(self):
        replica = self._replica()
        with self._killing() as names:
            names.append(replica["node"])
            self._site.reboot(replica["host"])
        time.sleep(LEASE)

    def host_off_the_network(self):
        replica = self._replica()
        with self._killing() as names:
            names.append(replica["node"])
            self._site.partition(replica["host"])
        time.sleep(self._rng.choice([A_WHILE, 3 * A_WHILE]))
        self._site.partition()

    def killed_gateway(self):
        with self._killing() as names:
            names.append(GATEWAYS[1])
            self._site.running[GATEWAYS[1]].process.kill()
            self._site.running[GATEWAYS[1]].process.wait()
        time.sleep(2)
        self._site.launch(GATEWAYS[1])

    def killed_controller(self):
        self._site.running[CONTROLLERS[1]].process.kill()
        time.sleep(2)
        self._site.launch(CONTROLLERS[1])

    def frozen_leader(self):
        with _frozen([self._site.pid(leader := self._site.leader())]):
            assert self._site.leader() != leader

    def leader_that_reaches_one_node(self):
        site, leader = self._site, self._site.leader()
        routes = [f"blackhole {site.address(name)}" for name in self._rng.sample(NODES, len(NODES) - 1)]
        site.hosts[leader][0].ip(*(f"route add {route}" for route in routes))
        eventually(lambda: time.sleep(0.5) or site.role(leader) == "standby", 60)
        site.hosts[leader][0].ip(*(f"route delete {route}" for route in routes))

    def slow_plans(self):
        (flag := self._site.root / "slow").touch()
        self.killed_engine()
        eventually(lambda: time.sleep(1) or len(self._site.serving()) == REPLICAS, 90)
        flag.unlink()

    def _sick_engine(self, how):
        replica = self._replica()
        self._site.shell(replica["host"], f"printf {how} >/run/{replica['pid']}")
        self._until_replaced(replica)
        self._site.shell(replica["host"], f"rm /run/{replica['pid']}")

    def engine_that_answers_500(self):
        self._sick_engine("fail")

    def engine_that_answers_nothing(self):
        self._sick_engine("hang")

    def damaged_records(self):
        records = sorted(records_of(self._site, self._replica()["node"]).rglob("*.json"))
        for path in self._rng.sample(records, min(3, len(records))):
            with suppress(OSError, ValueError):  # it is damaged already, or has gone meanwhile
                DAMAGE[self._rng.choice(sorted(DAMAGE))](path)
        time.sleep(LEASE)

    def deleted_workdir(self):
        shutil.rmtree(self._site.declared(self._replica()["node"])["workdir"], ignore_errors=True)
        time.sleep(LEASE)

    def frozen_agents(self):
        host = self._site.hosts[self._replica()["host"]][0].process.pid
        lines = {pid: procs.command_line(pid) for pid in descendants(host)}
        agents = [pid for pid, line in lines.items() if "llmgw-agent" in line]
        assert agents
        with _frozen(self._rng.sample(agents, self._rng.randint(1, len(agents)))):
            time.sleep(A_WHILE)

    def held_lock(self):
        with lock_held(self._site, self._replica()["node"]):
            time.sleep(A_WHILE)

    def stepped_clocks(self):
        """They stay wrong."""
        for name in self._rng.sample(sorted(self._site.clocks), 3):
            self._site.clocks[name].set(self._rng.choice([0, -300, -3600, 3600]))
        time.sleep(2)

    def git_server_that_hangs(self):
        with _frozen([self._site.git_server.pid]):
            self.killed_gateway()
            time.sleep(A_WHILE)

    def rollout(self):
        self._site.profile("m")["args"] = ["--seed", str(self._rng.randrange(10**6))]
        self._site.push()

    def new_ssh_timeout(self):
        ssh = self._site.cluster["ssh"]
        ssh["timeout"] = {"8s": "9s", "9s": "8s"}[ssh["timeout"]]
        self._site.push()

    def renamed_node(self):
        node = self._site.declared(self._replica()["node"])
        node["name"] = f"{Path(node['workdir']).name}{self._rng.randrange(1000)}"
        self._site.push()

    def invalid_commit(self):
        self._commit(lambda cluster: cluster | {"nodes": "none"})

    def address_that_cannot_be_bound(self):
        self._commit(lambda cluster: cluster | {"gateway": cluster["gateway"] | {"listen": "192.0.2.1:8080"}})

    def commit_that_loses_every_node(self):
        self._commit(
            lambda cluster: cluster | {"nodes": [node | {"python": "/no/python"} for node in cluster["nodes"]]}
        )


KINDS = sorted(name for name in vars(Faults) if not name.startswith("_"))
