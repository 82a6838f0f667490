import sqlite3

import pytest

from llmgw.cli.main import main
from llmgw.model.errors import LlmgwError
from llmgw.store import history
from llmgw.store.history import History


def record(steps=()):
    History().end(History().begin("lab", "abc", None, "run", "ops"), "done", list(steps))


def test_the_history_is_limited_in_applies_and_bytes(monkeypatch):
    monkeypatch.setattr(history, "MAX_APPLIES", 3)
    monkeypatch.setattr(history, "MAX_BYTES", 100)
    for _ in range(5):
        record()
    assert [row["id"] for row in History().latest(9)] == [5, 4, 3]
    record([{"message": "x" * 200}])
    assert [row["id"] for row in History().latest(9)] == [6]


def test_an_apply_that_never_ended_shows_as_interrupted(capsys):
    History().begin("lab", "abc", None, "run", "ops")
    record()
    assert main(["history"]) == 0 and "interrupted" in capsys.readouterr().out.splitlines()[1]


def test_a_history_of_a_later_format_is_refused_and_kept():
    record()
    sqlite3.connect(History().path).execute("PRAGMA user_version = 2").connection.close()
    with pytest.raises(LlmgwError, match="later llmgw"):
        record()
