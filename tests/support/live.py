"""A cluster of real agents on this machine, driven through the command line."""

import json
import os
import signal
import subprocess
import sys
import urllib.request
import uuid
from contextlib import suppress

from llmgw.agent import procs
from tests.support.config import Config
from tests.support.tools import PYTHON, STANDINS, commit, eventually

ENGINE = [PYTHON, "-I", "-S", str(STANDINS / "engine.py")]


class Live(Config):
    def __init__(self, root):
        super().__init__(root, f"test-{uuid.uuid4().hex[:8]}")  # a cluster's claims hold across the machine
        self.cluster["engines"] = {"llamacpp": {"command": ENGINE}, "vllm": {"command": ENGINE}}
        self.policy(max_backoff="1s")
        self.cluster["gateway"] = {"listen": "127.0.0.1:0"}
        self.weights = root / "tiny.gguf"
        self.weights.write_bytes(b"GGUF")
        self.source = None  # what -C gets; the folder, written anew, unless a test says otherwise
        self.command = [sys.executable, "-m", "llmgw"]
        self.inside = []  # the prefix that runs a command in a test host's namespace
        self.workdirs, self._children = [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for child in self._children:
            child.kill()
            child.communicate()
        for folder in self.records():
            with suppress(OSError):
                status, launch = (json.loads((folder / name).read_text()) for name in ("status.json", "launch.json"))
                roots = [procs.recorded(status, role) for role in ("supervisor", "engine")]
                procs.kill_all(lambda: procs.family(roots, [launch["mark"]]), 5)  # noqa: B023

    def node(self, name="a", via=None, **settings):
        reach = {"host": "127.0.0.1", "ssh": via.settings, "python": PYTHON} if via else {"local": True}
        self.cluster["nodes"].append({"name": name, "workdir": str(self.root / f"node-{name}"), **reach, **settings})
        self.workdirs.append(self.cluster["nodes"][-1]["workdir"])
        return self

    def configured(self, ssh_config):
        """With one node, a, of which only this ssh config tells how to reach it."""
        (self.root / "ssh_config").write_text(ssh_config)
        return self.node(local=False, python=PYTHON, ssh={"config_file": str(self.root / "ssh_config")})

    def model(self, name="m", replicas=1, source=None, **profile):
        profiles = [{"name": "p", "engine": "llamacpp", **profile}]
        self.models[name] = {
            "name": name,
            "source": source or str(self.weights),
            "replicas": replicas,
            "profiles": profiles,
        }
        return self

    def push(self, message="Change the config"):
        """Commits the config, and makes its repo the source."""
        self.source = f"file://{self.folder}"
        return commit(self.write(), message)

    def controller(self, *args, state_dir=None, gateway=False, **options):
        controller = Running(
            self, ["run", "--listen", "127.0.0.1:0", *["--no-gateway"] * (not gateway), *args], state_dir, options
        )
        controller.url = f"http://127.0.0.1:{controller.until('listening')['port']}"
        return controller

    def gateway(self, *args, state_dir=None, **options):
        gateway = Running(self, ["gateway", *args], state_dir, options)
        gateway.url = gateway.until("gateway_listening")["url"]
        return gateway

    def records(self):
        pattern = f"machines/*/{self.cluster['name']}*/records/replicas/*"
        return [folder for workdir in self.workdirs for folder in (self.root / workdir).glob(pattern)]

    def spawn(self, *args, env=None, inside=None, **options):
        source = self.source or str(self.write())
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [*(inside or self.inside), *self.command, *map(str, args), "-C", source]
        self._children.append(
            subprocess.Popen(command, text=True, env=os.environ | (env or {}), cwd=self.root, **streams | options)
        )
        return self._children[-1]

    def run(self, *args, code=0, **options):
        child = self.spawn(*args, **options)
        out, errors = child.communicate(timeout=900)
        assert code in (None, child.returncode) and "Traceback" not in errors, (
            f"exit {child.returncode}\n{out}\n{errors}"
        )
        return subprocess.CompletedProcess(args, code, out, errors)

    def json(self, *args, **options):
        return json.loads(self.run(*args, "--json", **options).stdout)

    def apply(self, *args, **options):
        return self.run("apply", "--auto-approve", *args, **options)

    def plan(self):
        return self.json("plan")

    def seen(self, name="a"):
        return next(node for node in self.json("observe")["nodes"] if node["name"] == name)

    def replicas(self, state=None):
        found = [{**r, "node": node["name"]} for node in self.json("observe")["nodes"] for r in node["replicas"]]
        return [replica for replica in found if state in (None, replica["state"])]

    def ready(self):
        [replica] = self.replicas("ready")
        return replica

    def shown(self, job="j"):
        return self.json("train", "show", job)

    def supervisor(self, replica):
        [folder] = [folder for folder in self.records() if folder.name == replica["id"]]
        return json.loads((folder / "status.json").read_text())["supervisor"][0]


class Running:
    """A controller or a gateway in the background, and the events in its log."""

    def __init__(self, live, args, state_dir, options):
        self.log = live.root / f"process-{uuid.uuid4().hex[:6]}.log"
        options["env"] = options.get("env", {}) | ({"LLMGW_STATE_DIR": str(live.root / state_dir)} if state_dir else {})
        with self.log.open("w") as log:
            self.process = live.spawn(args[0], "--interval", "0.2", *args[1:], stderr=log, **options)

    def events(self, event, text=""):
        lines = [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]
        assert not any("trace" in line for line in lines), lines
        return [line for line in lines if line["event"] == event and text in line["message"]]

    def until(self, event, text="", number=1):
        try:
            eventually(lambda: len(self.events(event, text)) >= number, 60)
        except AssertionError:
            print(self.log.read_text())
            raise
        return self.events(event, text)[-1]

    def stop(self):
        self.process.terminate()
        assert self.process.wait(30) == 0


def ask(replica, path="/self"):
    """Asks the stand-in engine, by default for its description of itself."""
    with urllib.request.urlopen(f"http://127.0.0.1:{replica['port']}{path}", timeout=30) as response:
        return json.load(response)


def from_clients(replica):
    """The requests that a stand-in chat engine has had since the two with which its node checked it."""
    return ask(replica)["seen"][2:]


def kill(pid, number=signal.SIGKILL):
    os.kill(pid, number)
