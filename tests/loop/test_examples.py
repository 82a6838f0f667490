import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.tools import ROOT, eventually, git, program


@pytest.mark.slow
def test_the_github_workflow_passes_actionlint():
    done = subprocess.run(
        [program("actionlint"), ROOT / "examples/github-actions.yaml"], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout


def planning_lines(service):
    if service == "github":
        steps = yaml.safe_load((ROOT / "examples/github-actions.yaml").read_text())["jobs"]["plan"]["steps"]
        return next(step["run"] for step in steps if step.get("name") == "Plan")
    return "\n".join(yaml.safe_load((ROOT / "examples/gitlab-ci.yaml").read_text())["plan"]["script"][:-1])


@pytest.mark.parametrize("service", ["github", "gitlab"])
def test_the_examples_commands_plan_a_change_from_the_published_snapshot(live, service):
    live.node().model().push()
    controller = live.controller("--publish-branch")
    controller.until("applied")
    show = ["git", "-C", live.folder, "show", "llmgw-snapshot:snapshot.json"]
    eventually(lambda: b'"ready"' in subprocess.run(show, capture_output=True, check=False).stdout)
    controller.stop()
    live.model(replicas=2).push()
    runner = live.root / "runner"
    git(live.root, "clone", "--depth=1", live.source, runner)
    env = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "RUNNER_TEMP": runner,
        "GITHUB_STEP_SUMMARY": os.devnull,
    }
    subprocess.run(["bash", "-ec", planning_lines(service)], cwd=runner, env=env, check=True)
    assert "**1 to start.**" in (runner / "plan.md").read_text() and "s old." in (runner / "plan.md").read_text()
