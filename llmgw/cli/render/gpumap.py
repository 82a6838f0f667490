"""Draws the fleet's GPUs in a terminal, for `llmgw status --watch`."""

from typing import Any

from llmgw.cli.render.jobs import job_row
from llmgw.cli.render.output import Line, Span, columns
from llmgw.model.text import short

BAR = 24
_MODEL_COLOURS = ("blue", "green", "red", "cyan", "bright_blue", "bright_green", "bright_red", "bright_cyan")
_KINDS = {
    "job": ("magenta", "+"),
    "slurm": ("yellow", "S"),
    "foreign": ("bright_black", "x"),
    "reserved": ("bright_black", "r"),
}
LEVEL_STYLES = {"healthy": "green", "changing": "yellow", "degraded": "yellow", "down": "red", "unknown": "red"}
_HEALTH = {"healthy": "green", "down": "red", "removed": "red", "asleep": "dim", "off": "dim"}


def gpu_map(fleet_view: dict[str, Any], width: int, height: int | None) -> list[Line]:
    """If `height` is too small for everything, the rows that need attention are kept."""
    colours = {model["name"]: _MODEL_COLOURS[at % len(_MODEL_COLOURS)] for at, model in enumerate(fleet_view["models"])}
    models = sorted(fleet_view["models"], key=lambda model: model["health"] in ("healthy", "asleep", "off"))
    nodes = sorted(fleet_view["nodes"], key=lambda node: node["state"] == "ready" and not node["waits"])
    longest = max((len(node["name"]) for node in nodes), default=0)
    parts = [
        ([line for node in nodes for line in _node(node, colours, longest, width)], "node"),
        (columns([_model(model, colours) for model in models], indent=""), "model"),
        (columns([job_row(job) for job in fleet_view["jobs"]], indent=""), "job"),
    ]
    lines = [_head(fleet_view)]
    room = (height or 10**9) - 1 - 2 * len(parts)
    max_lines = {noun: min(len(part), room // 4) for part, noun in parts[1:]}
    for part, noun in parts:
        limit = max(1, max_lines.get(noun, room - sum(max_lines.values())))
        more: list[Line] = [[(f"and more; `llmgw status` has every {noun}", "dim")]] if len(part) > limit else []
        lines += [[], *part[:limit], *more] if part else []
    return lines


def _head(fleet_view: dict[str, Any]) -> Line:
    applied, health = fleet_view["applied"], fleet_view["health"]
    verdict = health["summary"] if health["level"] == "healthy" else f"{health['level']}: {health['summary']}"
    revision = f"  applied {short(applied['revision'])} {applied.get('subject', '')[:50]}" if applied else ""
    return [(fleet_view["cluster"], "bold"), "  ", (verdict, LEVEL_STYLES[health["level"]]), revision]


def _node(node: dict[str, Any], colours: dict[str, str], longest: int, width: int) -> list[Line]:
    loan = node["slurm"] and node["slurm"]["phase"]
    state = node["state"] if node["state"] != "ready" or loan in (None, "llmgw") else loan
    head: list[Span] = [
        (f"{node['name']:<{longest}} ", "bold"),
        (f"{state:<12}", "green" if state == "ready" else "yellow"),
    ]
    cells = [[f"{gpu['index']:>2} ", *_bar(gpu, colours)] for gpu in node["cards"]]
    cells += [[f"CPU {', '.join(part['name'] for part in node['on_cpu'])}"]] if node["on_cpu"] else []
    across = max(1, (width - longest - 13) // (BAR + 4))
    rows = [[span for cell in cells[at : at + across] for span in (*cell, " ")] for at in range(0, len(cells), across)]
    lines: list[Line] = [[*(head if not at else [" " * (longest + 13)]), *row] for at, row in enumerate(rows or [[]])]
    for wait in node["waits"]:
        lines.append([" " * (longest + 1), (wait["reason"], "dim")])
    return lines


def _bar(gpu: dict[str, Any], colours: dict[str, str]) -> list[Span]:
    """Each kind of use also has its own fill character, so that the bar can be read without colour."""
    spans: list[Span] = []
    drawn = used_mib = 0
    for part in gpu["parts"]:
        used_mib += part["mib"]
        size = min(max(1, round(BAR * used_mib / (gpu["memory_mib"] or 1)) - drawn), BAR - drawn)
        colour, filler = _KINDS.get(part["kind"]) or (colours.get(part["name"], "blue"), "=")
        named = part["kind"] != "reserved" and size > 3
        spans.append(((part["name"] + " " if named else "")[:size].ljust(size, filler), f"reverse {colour}"))
        drawn += size
    return [*spans, ((gpu["unusable"] or "")[: BAR - drawn].ljust(BAR - drawn, "."), "dim")]


def _model(model: dict[str, Any], colours: dict[str, str]) -> list[Span]:
    health = model["health"], _HEALTH.get(model["health"], "yellow")
    waits = "; ".join(wait["reason"] for wait in model["waits"])
    return [
        (model["name"], f"bold {colours[model['name']]}"),
        health,
        f"{model['ready']} of {model['min']} ready",
        waits,
    ]
