import re
import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from llmgw.cli.options import write_file
from llmgw.cli.render.output import show
from llmgw.config.schema import FOLDER
from llmgw.engines import starter
from llmgw.model.errors import LlmgwError

EXAMPLE = "llmgw init fleet --node cuda01 ops@cuda02.example.org"

CLUSTER = """\
# yaml-language-server: $schema=.schemas/cluster.schema.json
version: 1
name: {name:<21} # nodes keep replicas under this name: choose it before the first apply
nodes:
"""
THIS_MACHINE = """\
  - name: local
    local: true             # this machine, with no sshd
  # - name: cuda01
  #   host: cuda01.example.org    # anything that `ssh HOST` reaches without a password
"""
MODEL = f"""\
# yaml-language-server: $schema=../.schemas/model.schema.json
name: smol
source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
replicas: 1
profiles:
  - name: cpu
    engine: {starter.FOR_CPUS}
    context_length: 2048
    # gpu: {{}}               # run on any GPU instead of the CPU
"""


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", nargs="?", type=Path, default=Path(), help="where (default: .)")
    hosts = "look at these machines, each [USER@]HOST[:PORT] or `local`, and write a config that fits them"
    parser.add_argument("--node", metavar="HOST", nargs="+", action="extend", help=hosts)


def run(args: Namespace) -> None:
    folder: Path = args.folder
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", folder.resolve().name).strip("._-")[:63] or "demo"
    head = CLUSTER.format(name=name)
    config = {folder / "cluster.yaml": head + THIS_MACHINE, folder / "catalog" / "smol.yaml": MODEL}
    schemas = {
        folder / ".schemas" / name: (FOLDER / name).read_text()
        for name in (f"{kind}.schema.json" for kind in ("cluster", "model", "job", "runtime"))
    }
    _refuse_to_overwrite(config)
    if args.node:
        config |= _config_for_hosts(folder, name, head, args.node)
        _refuse_to_overwrite(config)
    for path, text in (config | schemas).items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise LlmgwError(f"{path.parent} cannot be made: {error.strerror}") from None
        write_file(path, text)
    where = f" -C {shlex.quote(str(folder))}" if folder != Path() else ""
    next_steps = [f"llmgw doctor{where}"] if args.node else []
    next_steps += [f"llmgw plan{where}", f"llmgw apply{where}", f'llmgw chat smol "Hello"{where}']
    show([[f"Wrote {', '.join(map(str, config))}. Next:"], *([f"  {step}"] for step in next_steps)])


def _refuse_to_overwrite(config: dict[Path, str]) -> None:
    for path in config:
        if path.exists():
            raise LlmgwError(f"{path} exists already, and init overwrites nothing")


def _config_for_hosts(folder: Path, name: str, head: str, hosts: list[str]) -> dict[Path, str]:
    from llmgw.control import adopt

    nodes = adopt.nodes_of(hosts)
    seen = adopt.observe_nodes(name, nodes)
    lines = "".join(f"{line}\n" for node in nodes for line in adopt.node_lines(node, seen[node.name]))
    chat = adopt.chat_model(list(seen.values()))
    return {folder / "cluster.yaml": head + lines} | ({folder / "catalog" / "chat.yaml": chat} if chat else {})
