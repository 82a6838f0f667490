"""The result of one of `llmgw doctor`'s checks on one node."""

from dataclasses import dataclass
from enum import StrEnum


class Level(StrEnum):
    OK = "ok"
    WARNING = "warning"
    PROBLEM = "problem"


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    message: str
    fix: str | None = None


def finding(check: str, failed: object, good: str, bad: str, fix: str, level: Level = Level.PROBLEM) -> Finding:
    return Finding(check, level, bad, fix) if failed else Finding(check, Level.OK, good)
