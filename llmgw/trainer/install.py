"""Installs a job's packages into a folder, beside those of the Python that runs this.

Its arguments are the folder, pip, and the wishes as JSON. Any further arguments are a command to run with the folder on
its paths, for a container, whose packages only a process inside it can see.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path


def pip(program: str, *args: str) -> None:
    env = {**os.environ, "PIP_ROOT_USER_ACTION": "ignore", "PIP_USER": "0", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    options = "--no-input", "--no-cache-dir", "--progress-bar=off", "--break-system-packages"
    if code := subprocess.call([sys.executable, program, "install", *options, *args], env=env):
        sys.exit(code)


def lacking(program: str, requirements: list[str]) -> list[str]:
    """With `--target`, pip would overlook what is installed, and bring a second torch of several GB."""
    torch = [f"torch=={each.version}" for each in metadata.distributions(name="torch")][:1]
    is_named = any(re.match(r"(?i)torch(?![\w.-])", each) for each in requirements)
    with tempfile.TemporaryDirectory() as folder:
        report, constraints = Path(folder, "report.json"), Path(folder, "constraints.txt")
        constraints.write_text("" if is_named else "".join(torch))
        pip(program, "--dry-run", "--quiet", "--report", str(report), "-c", str(constraints), *requirements)
        wanted = json.loads(report.read_text())["install"]
    named = {each.partition("@")[0].partition("[")[0].strip().lower(): each for each in requirements if "@" in each}
    return [
        named.get(each["metadata"]["name"].lower(), "{name}=={version}".format(**each["metadata"])) for each in wanted
    ]


def main(target: str, program: str, wishes: str, *command: str) -> None:
    packages, requirements = (json.loads(wishes)[key] for key in ("packages", "requirements"))
    os.makedirs(target, exist_ok=True)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (target, os.environ.get("PYTHONPATH"))))
    os.environ["PATH"] = f"{target}/bin:{os.environ['PATH']}"
    if packages:
        pip(program, "--no-deps", "--target", target, *packages)
    if requirements and (more := lacking(program, requirements)):
        pip(program, "--no-deps", "--upgrade", "--target", target, *more)
    if command:
        os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
