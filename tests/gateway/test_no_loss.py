import ast
import subprocess
import sys

from tests.support.tools import PYTHON, ROOT, eventually

LOAD = f"""
import sys, types, os; sys.path.insert(0, "{ROOT}")
from tests.support.client import streams, talk
def go_on(outcomes): return outcomes.total() < 10_000 or not os.path.exists(sys.argv[2])
print(dict(streams(types.SimpleNamespace(url=sys.argv[1]), talk("one pause two pause three"), 32, go_on)))
"""
ONE = f"""
import sys, types; sys.path.insert(0, "{ROOT}")
from tests.support.client import post, talk
print(post(types.SimpleNamespace(url=sys.argv[1]), talk("hello")))
"""
SELF = 'import sys, urllib.request as web; print(web.urlopen(f"http://127.0.0.1:{sys.argv[1]}/self").read())'


def test_a_rollout_and_a_lend_lose_no_request_of_ten_thousand(slurm):
    slurm.head().machine("a").machine("b").model(replicas=2).push()
    loop = slurm.controller(gateway=True)
    loop.until("applied")
    url, enough = loop.until("gateway_listening")["url"], slurm.root / "enough"
    with subprocess.Popen([*slurm.inside, sys.executable, "-c", LOAD, url, enough], stdout=subprocess.PIPE) as load:
        try:
            ports = {replica["node"]: replica["port"] for replica in slurm.replicas()}
            eventually(lambda: "chat/completions" in slurm.shell("a", f"{PYTHON} -c '{SELF}' {ports['a']}"))
            loop.until("applied", slurm.model(replicas=2, args=["--new"]).push("Roll"))
            slurm.slurm["lent"] = ["a"]
            loop.until("applied", slurm.push("Lend a"))
        finally:
            enough.touch()
        outcomes = ast.literal_eval(load.communicate(timeout=600)[0].decode())
    assert slurm.phases()["a"] == "lent" and slurm.engines() == {"head": 0, "a": 0, "b": 2}
    assert sum(outcomes.values()) >= 10_000 and all(isinstance(engine, int) for engine in outcomes), outcomes

    slurm.slurm["lent"] = "all"
    slurm.policy(drain_grace="0s")
    loop.until("applied", slurm.push("Lend all"))

    def refusal():
        output = subprocess.check_output([*slurm.inside, sys.executable, "-c", ONE, url], text=True)
        assert output.startswith("(503") and "lent to Slurm" in output
        return output

    eventually(lambda: "which is lent to Slurm" in refusal())  # the gateway's agents ask Slurm at times of their own
