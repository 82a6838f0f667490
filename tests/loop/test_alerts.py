"""The example alert rules, run by promtool on the metrics that the controller really exports."""

import subprocess
from dataclasses import replace

import pytest
import yaml
from prometheus_client import generate_latest

from llmgw.control.loop.controller import Role
from llmgw.control.loop.monitor import Monitor
from llmgw.model.snapshot import Fetched
from tests.support.offline import T4
from tests.support.tools import ROOT, program

pytestmark = pytest.mark.slow
RULES = ROOT / "examples/alerts.yaml"


def scrape(site, role=Role.ACTIVE, unreachable=(), **state):
    nodes = tuple(replace(node, reachable=node.name not in unreachable) for node in site.snapshot.nodes)
    snapshot = replace(site.snapshot, nodes=nodes, cluster_state=replace(site.snapshot.cluster_state, **state))
    monitor = Monitor(None)
    monitor.role(role, "")
    monitor.looked(site.desired(), snapshot)
    lines = generate_latest(monitor.metrics.registry).decode().splitlines()
    return dict(line.rsplit(" ", 1) for line in lines if line.startswith("llmgw_")) | {"up": "1"}


def labelled(series, instance):
    name, _, labels = series.partition("{")
    return f'{name}{{job="llmgw",instance="{instance}",{labels or "}"}'


CASES = {
    "healthy": (lambda site: [scrape(site), scrape(site, Role.STANDBY)], []),
    "a standby is down": (lambda site: [scrape(site), {"up": "0"}], ["ControllerUnreachable"]),
    "no controller": (lambda site: [{"up": "0"}], ["ControllerUnreachable", "HealthUnknown"]),
    "paused": (lambda site: [scrape(site, Role.PAUSED)], ["NoActiveController"]),
    "two leaders": (lambda site: [scrape(site), scrape(site)], ["SeveralActiveControllers"]),
    "one node gone": (lambda site: [scrape(site, unreachable="a")], ["ModelShort", "NodesUnreachable", "NotHealthy"]),
    "all nodes gone": (
        lambda site: [scrape(site, Role.BLOCKED, unreachable="ab")],
        ["HealthUnknown", "NoActiveController", "ModelDown", "NodesUnreachable", "NotHealthy"],
    ),
    "a replica fails every request": (
        lambda site: [scrape(site, failing={f"{r.id}/{r.pid}": "500" for r in site.snapshot.nodes[0].replicas})],
        ["ModelFailing", "NotHealthy"],
    ),
    "a replica answers nothing": (
        lambda site: [scrape(site, silent={f"{r.id}/{r.pid}": "no answer" for r in site.snapshot.nodes[0].replicas})],
        ["ModelSilent", "NotHealthy"],
    ),
    "a sleeping model fits nowhere": (
        lambda site: [scrape(site.model("off", {"min": 0}, gpu={"min_memory_gb": 500}))],
        ["ModelUnwakeable", "NotHealthy"],
    ),
    "rejected": (lambda site: [scrape(site, fetched=Fetched(rejected="no"))], ["CommitNotApplied", "NotHealthy"]),
}


@pytest.mark.parametrize("case", CASES)
def test_each_state_fires_its_alerts_and_no_other(site, tmp_path, case):
    site.node("a", T4).node("b", T4).model("m", 2).apply()
    scrapes, firing = CASES[case]
    series = [
        {"series": labelled(name, instance), "values": f"{value}x130"}
        for instance, metrics in enumerate(scrapes(site))
        for name, value in metrics.items()
    ]
    fired = {
        "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "125m",
        "exp_samples": [{"labels": f'{{alertname="Llmgw{name}"}}', "value": 1} for name in firing],
    }
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [fired]}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": [test]}))
    done = subprocess.run(
        [program("promtool"), "test", "rules", tmp_path / "test.yaml"], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_alert_has_a_case():
    names = {rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]}
    assert names == {f"Llmgw{name}" for _, firing in CASES.values() for name in firing}
