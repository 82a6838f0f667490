"""A reader who follows a guide to the letter, in a clone of the config repository.

| block     | what the reader does                                                                      |
|-----------|-------------------------------------------------------------------------------------------|
| `sh`      | runs it, in a shell that remembers exported variables and the folder                      |
| `console` | runs the lines that begin with `$`, and expects the others in the output; `...` is a gap  |
| `python`  | runs it                                                                                   |
| `yaml`    | writes the file that its first line names, or appends to it after `# added to`            |
| `diff`    | makes that edit in the file that its first line names                                     |
"""

import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import yaml

from tests.support.tools import ROOT, commit, eventually, git, write_tree

REMOTE = "git@example.org:ops/fleet.git"  # as the guides spell it
SMOL = """\
name: smol
source: {source}
replicas: {replicas}
profiles:
  - name: cpu
    engine: llamacpp
    context_length: 256
"""
GIT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    **{f"GIT_{role}_NAME": "Reader" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "reader@example.org" for role in ("AUTHOR", "COMMITTER")},
}


def blocks_of(page):
    """Each block of code as (the heading above it, its language, its text)."""
    heading, found = None, []
    pattern = r"^#+ ([^\n]+)$|^```(\w*)\n(.*?)^```$"
    for title, language, text in re.findall(pattern, (ROOT / "docs/guides" / page).read_text(), re.M | re.S):
        heading = title or heading
        if language:
            found.append((heading, language, text))
    return found


class Reader:
    """`fleet` is a `Live` or a `Lab`, whose settings and nodes become the repository's first commit."""

    def __init__(self, page, fleet, replicas=1, files=None, cluster=""):
        self.fleet, self.left, self.controller = fleet, blocks_of(page), None
        self.clone, self.remote = fleet.root / "clone", fleet.root / "fleet.git"
        self.spellings = {REMOTE: f"file://{self.remote}"}  # what the reader types instead of the page's examples
        self.env = GIT | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        self.inside, self.folder = fleet.inside, self.clone
        self._background = []
        # The guides log in to nodes by name. Each test host's name and keys are in this file, and no other host's.
        self.ssh_config = fleet.root / "ssh_config"
        self.prelude = f'ssh() {{ command ssh -F {shlex.quote(str(self.ssh_config))} "$@"; }}'
        smol = SMOL.format(source=fleet.weights, replicas=replicas)
        write_tree(self.clone, {"cluster.yaml": self._cluster(cluster), "catalog/smol.yaml": smol} | (files or {}))
        commit(self.clone, "Serve smol")
        git(fleet.root, "init", "--bare", self.remote)
        git(self.clone, "remote", "add", "origin", self.remote)
        git(self.clone, "push", "--set-upstream", "origin", "main")
        fleet.source = self.spellings[REMOTE]

    def _cluster(self, more):
        """Each node is one line, as in the guides. Test hosts share a workdir, as machines may over NFS."""
        settings = dict(self.fleet.cluster)
        nodes = settings.pop("nodes")
        if hosts := getattr(self.fleet, "hosts", None):
            ssh = settings["ssh"]
            lines = [f"Host {name}\n  HostName {self.fleet.address(name)}" for name in hosts]
            lines += ["Host *", "User root", "BatchMode yes"]
            lines += [f"IdentityFile {ssh['identity_file']}", f"UserKnownHostsFile {ssh['known_hosts']}"]
            self.ssh_config.write_text("\n".join(lines) + "\n")
            settings["ssh"] = {"config_file": str(self.ssh_config), "timeout": ssh["timeout"]}
            settings["workdir"] = str(self.fleet.root / "workdir")
            del settings["gateway"]  # the controller has a network of its own, so the default port is free
            nodes = [{key: node[key] for key in node if key not in ("host", "workdir")} for node in nodes]
        listed = "".join(f"  {line}\n" for line in yaml.safe_dump(nodes, sort_keys=False).splitlines())
        return f"{yaml.safe_dump(settings)}{more}nodes:\n{listed}"

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        for process in self._background:
            process.kill()
            process.wait()
        assert error or not self.left, "the test has not run every block of the page"

    def start_controller(self, **options):
        """From now on, the reader waits after each push until the controller has applied it."""
        self.controller = self.fleet.controller("--interval", "0.5", **options)
        self.wait_until_applied()

    def wait_until_applied(self):
        self.controller.until("applied", git(self.clone, "rev-parse", "HEAD"))

    def push(self, message):
        commit(self.clone, message)
        git(self.clone, "push")
        self.wait_until_applied()

    def take(self, heading):
        """The next block under the heading, which then counts as run."""
        block = next(block for block in self.left if block[0] == heading)
        self.left.remove(block)
        text = block[2]
        for written, typed in self.spellings.items():
            text = text.replace(written, typed)
        return block[1], text

    def follow(self, heading):
        """Does all the remaining blocks under the heading, and returns what they printed."""
        printed = self.step(heading)
        while any(block[0] == heading for block in self.left):
            printed += self.step(heading)
        return printed

    def step(self, heading):
        language, text = self.take(heading)
        printed = getattr(self, f"_{language}")(text) or ""
        if self.controller and "git push" in text:
            self.wait_until_applied()
        return printed

    def start(self, heading=None, command=None, **env):
        """For a command that keeps running, such as the controller."""
        command = command or self.take(heading)[1]
        self._background.append(self._spawn(f"exec {command}", env))
        return self._background[-1]

    def _spawn(self, script, env, **streams):
        words = [*self.inside, "bash", "-e", "-o", "pipefail", "-c", script]
        env = os.environ | self.env | env
        return subprocess.Popen(words, cwd=self.folder, env=env, stdin=subprocess.DEVNULL, text=True, **streams)

    def run(self, script):
        """Returns the exit code, and what it printed."""
        process = self._spawn(f"{self.prelude}\n{script}", {}, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        self._background.append(process)
        printed = process.communicate(timeout=180)[0]
        return process.returncode, printed

    def until(self, script, text=""):
        """Repeats the script until it succeeds and prints the text."""

        def done():
            time.sleep(0.1)  # a shell for every try would take the CPU from what it waits for
            code, printed = self.run(script)
            return code == 0 and text in printed

        eventually(done, 60)

    def _sh(self, script):
        kept = self.fleet.root / "environment"
        code, printed = self.run(f"{script}\nenv -0 >{shlex.quote(str(kept))}")
        print(f"{script}\n{printed}")
        assert code == 0 and "Traceback" not in printed
        after = dict(entry.split("=", 1) for entry in kept.read_text().split("\0")[:-1])
        self.env |= {name: after[name] for name in re.findall(r"export (\w+)", script)}
        self.folder = after["PWD"]
        return printed

    def _console(self, text):
        lines = text.splitlines()
        printed = self._sh("\n".join(line[2:] for line in lines if line.startswith("$ ")))
        for line in lines:
            if not line.startswith("$ "):
                pattern = ".*".join(map(re.escape, " ".join(line.split()).split("...")))
                assert any(re.fullmatch(pattern, " ".join(real.split())) for real in printed.splitlines()), line
        return printed

    def _python(self, script):
        return self._sh(shlex.join([sys.executable, "-c", script]))

    def _yaml(self, text):
        first, content = text.split("\n", 1)
        with (self.clone / first.split()[-1]).open("a" if "added to" in first else "w") as file:
            file.write(content)

    def _diff(self, text):
        first, *lines = text.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        self.edit(first.split()[-1], old, new)

    def edit(self, name, old, new):
        path = self.clone / name
        assert path.read_text().count(old) == 1, f"{name} should have this once:\n{old}"
        path.write_text(path.read_text().replace(old, new))
