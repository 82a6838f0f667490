import os
import pty
import re
import select
import shlex
import signal
import subprocess
import sys

import pytest

from llmgw.cli.main import COMMANDS, main, parser_for
from llmgw.cli.render.gpumap import gpu_map
from llmgw.cli.render.output import plain
from llmgw.web.view import fleet_view
from tests.support.offline import A100
from tests.support.tools import ROOT, eventually, program

HEAVY = {"paramiko", "git", "aiohttp", "rich", "uvloop", "prometheus_client", "jsonschema", "sqlite3", "asyncio"}


def imported(*args):
    script = (
        "import sys, llmgw.cli.main as cli\ntry: cli.main(sys.argv[1:])\nfinally: print(*sys.modules, file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-c", script, *args], capture_output=True, text=True, check=True)
    return set(done.stderr.split())


def test_help_and_validate_import_only_what_they_use():
    assert not imported("--help") & {*HEAVY, "yaml", "llmgw.config"}
    assert not imported("validate", "-C", ROOT / "examples/facts") & {*HEAVY, "llmgw.planner", "llmgw.control"}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_commands_help_has_an_example_that_parses(command, capsys, monkeypatch):

    monkeypatch.setenv("COLUMNS", "300")
    with pytest.raises(SystemExit):
        main([command, "--help"])
    args = shlex.split(re.search(r"^Example: llmgw ([^>\n]*)", capsys.readouterr().out, re.MULTILINE)[1])
    assert parser_for(command).parse_args(args).command == command


def test_bash_completes_commands_and_flags_and_zsh_takes_its_script(capsys, tmp_path):
    for shell in "bash", "zsh":
        main(["completion", shell])
        (tmp_path / shell).write_text(capsys.readouterr().out)

    def completed(*args):
        script = f'. {tmp_path}/bash; COMP_WORDS=("$@"); COMP_CWORD=$(($#-1)); _shtab_llmgw; echo "${{COMPREPLY[@]}}"'
        return subprocess.check_output(["bash", "-c", script, "-", "llmgw", *args], text=True).split()

    assert (completed("doc"), completed("plan", "--surv"), completed("train", "dow")) == (
        ["doctor"],
        ["--survive"],
        ["download"],
    )
    subprocess.run([program("zsh"), "-n", tmp_path / "zsh"], check=True)


def test_a_gpu_reads_without_colour_and_a_small_screen_keeps_what_is_wrong(site):
    for number in range(40):
        site.node(f"n{number:02}", A100)
    site.see_gpu("n00", 0, foreign_mib=10240)
    site.model("m", gpu_memory_mib=40960).job(gpu_memory_mib=20480, node="n00").apply()
    site.disconnect("n39")
    lines = list(map(plain, gpu_map(fleet_view(site.desired(), site.snapshot, site.plan().made), 100, 24)))
    assert len(lines) <= 24 and lines[2].startswith("n39 unreachable")
    assert "n00 ready        0 m ==========j ++++xxx..." in lines


@pytest.mark.parametrize("env", [{}, {"NO_COLOR": "1"}], ids=["with rich", "plain"])
def test_watch_draws_each_change_until_it_is_interrupted(live, driver, env):
    live.node(**driver.gpus(A100)).model("llama", gpu={})
    ours, theirs = pty.openpty()
    watch, screen = (
        live.spawn("status", "--watch", stdout=theirs, env={"TERM": "xterm", "NO_COLOR": ""} | env),
        bytearray(),
    )

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 2**16))
        return text in screen

    eventually(lambda: shows(b"1 step to take"))
    live.apply()
    eventually(lambda: shows(b"llama ====="))
    watch.send_signal(signal.SIGINT)
    eventually(lambda: shows(b"") and watch.poll() == 0)
    assert (b"\x1b[" in screen) == (not env)
    os.close(ours), os.close(theirs)
