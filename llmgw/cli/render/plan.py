"""A plan as text and as Markdown."""

import re
from collections import Counter
from collections.abc import Sequence

from llmgw.cli.render.output import Line, Span, columns, sanitize
from llmgw.model.changes import Change, grouped
from llmgw.model.desired import Desired
from llmgw.model.plan import Plan, Wait
from llmgw.model.slurm import Loan
from llmgw.model.steps.base import Step
from llmgw.model.steps.replicas import Start
from llmgw.model.text import clock, count, gpu_list, size, some

_COLORS = {"+": "green", "-": "red", ">": "cyan"}
MARKDOWN_LIMIT = 60_000  # characters; GitHub refuses a comment longer than 65,536


def title(desired: Desired) -> str:
    commit = desired.commit
    if not commit:
        return desired.name
    return f'{commit.sha[:7]} "{commit.subject[:100]}"' + (" with uncommitted changes" if commit.dirty else "")


def sign(step: Step) -> tuple[str, str]:
    return f"{step.sign} {step.action}", _COLORS[step.sign]


def _why(step: Step) -> str:
    return step.reason + (f" (after {some([str(id) for id in step.after])})" if step.after else "")


def _wait(wait: Wait) -> str:
    when = clock(wait.until) if wait.until else ""
    return wait.reason + (f"; until {when}" if when not in wait.reason else "")


def summary(plan: Plan) -> str:
    actions = Counter((step.sign == ">", step.action) for step in plan.steps)  # starts and stops come first
    steps = ", ".join(f"{number} to {action.removeprefix('slurm_')}" for (_, action), number in sorted(actions.items()))
    return (steps or without_steps(plan.changes)) + (f"; {len(plan.waiting)} waiting." if plan.waiting else ".")


def _fetch_lines(plan: Plan) -> list[str]:
    sizes = [step.fetch_bytes for step in plan.steps if isinstance(step, Start) and step.fetches]
    if not sizes:
        return []
    total = size(sum(filter(None, sizes)))
    if all(sizes):
        return [f"The nodes must fetch {total}."]
    return [f"The nodes must fetch {f'more than {total}' if any(sizes) else 'weights'}; `llmgw lock` tells how much."]


def without_steps(changes: Sequence[Change]) -> str:
    if any(change.kind == "config" for change in changes):
        return "No steps, but settings may differ"
    return f"No steps, and {count(len(changes), 'change')} to the settings" if changes else "No changes"


def step_lines(steps: Sequence[Step]) -> list[Line]:
    numbered = any(step.after for step in steps)
    rows: list[list[Span]] = [
        [
            (str(step.id) if numbered else "", "dim"),
            sign(step),
            (step.subject, "bold"),
            step.place,
            step.detail,
            (_why(step), "dim"),
        ]
        for step in steps
    ]
    lines: list[Line] = []
    for step, line in zip(steps, columns(rows), strict=True):
        lines.append(line)
        lines += [["      ", (change.text, "yellow")] for change in step.changed]
    return lines


def change_lines(changes: Sequence[Change]) -> list[Line]:
    return columns([[(f"~ {subject}", "yellow"), text] for subject, text in grouped(changes)])


def owners(loan: Loan) -> str:
    """Empty unless the node is split between both sides."""
    sides = ("llmgw", loan.kept_gpus), ("Slurm", loan.lent_gpus)
    return ", ".join(f"{gpu_list(gpus)} for {side}" for side, gpus in sides if gpus)


def _split_nodes(plan: Plan) -> list[tuple[str, str, str]]:
    return [(name, loan.phase.value, text) for name, loan in plan.slurm.nodes.items() if (text := owners(loan))]


def waiting_lines(plan: Plan) -> list[Line]:
    rows: list[list[Span]] = [[("waiting", "yellow"), (wait.name, "bold"), _wait(wait)] for wait in plan.waiting]
    return columns(rows + [[("warning", "bold yellow"), warning] for warning in plan.warnings])


def plan_lines(desired: Desired, plan: Plan, remark: str = "") -> list[Line]:
    lines: list[Line] = [[(f"Plan for {title(desired)}", "bold"), (remark and f", {remark}", "dim")]]
    splits = columns([[(phase, "cyan"), (name, "bold"), text] for name, phase, text in _split_nodes(plan)])
    for part in step_lines(plan.steps), change_lines(plan.changes), splits, waiting_lines(plan):
        lines += [[], *part] if part else []
    return [*lines, [], *([line] for line in _fetch_lines(plan)), [(summary(plan), "bold")]]


def markdown(desired: Desired, plan: Plan, remark: str = "") -> str:
    lines = [f"### Plan for {_escaped(title(desired))}", "", f"**{summary(plan)}**"]
    lines += ["", _escaped(f"{remark[0].upper()}{remark[1:]}.")] if remark else []
    lines += [part for line in _fetch_lines(plan) for part in ("", line)]
    warnings = [f"- **Warning:** {_escaped(warning)}" for warning in plan.warnings]
    waiting = [_row(wait.name, wait.code, _wait(wait)) for wait in plan.waiting]
    steps = [_step_row(step) for step in plan.steps]
    changes = [_row(subject, text) for subject, text in grouped(plan.changes)]
    sections = [
        ([], warnings, "warning", 0.15),
        (["| changes | how |", "|---|---|"], changes, "change", 0.15),
        (["| # | step | what | where | profile | why |", "|--:|---|---|---|---|---|"], steps, "step", 0.45),
        (["| node | in Slurm | GPUs |", "|---|---|---|"], [_row(*each) for each in _split_nodes(plan)], "node", 0.05),
        (["| waiting | code | why |", "|---|---|---|"], waiting, "wait", 0.15),
    ]
    for head, rows, noun, fraction in sections:
        if rows:
            lines += ["", *head, *_clipped(rows, noun, int(MARKDOWN_LIMIT * fraction))]
    return "\n".join(lines) + "\n"


def _clipped(rows: list[str], noun: str, room: int) -> list[str]:
    for at, row in enumerate(rows):
        room -= len(row) + 1
        if room < 0:
            return [*rows[:at], "", f"And {count(len(rows) - at, f'more {noun}')}; `llmgw plan` shows all."]
    return rows


def _step_row(step: Step) -> str:
    row = _row(str(step.id), sign(step)[0], step.subject, step.place, step.detail, _why(step))
    return row.removesuffix(" |") + "".join(f"<br>{_escaped(change.text)}" for change in step.changed) + " |"


def _row(*cells: str) -> str:
    return f"| {' | '.join(map(_escaped, cells))} |"


def _escaped(text: str) -> str:
    """Escapes Markdown, so that the text gives no markup, no image, and no mention that would notify somebody."""
    escaped = re.sub(r"([\\`*_\[\]<>|~&#$!])", r"\\\1", " ".join(sanitize(text).split()))
    return re.sub(r"(?<![A-Za-z0-9])@", "@&#8203;", escaped)
