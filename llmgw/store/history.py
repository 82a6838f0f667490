"""The applies that this controller made, in SQLite."""

import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from llmgw.model.desired import Commit
from llmgw.model.errors import LlmgwError
from llmgw.store.paths import state_dir

FORMAT = 1
MAX_APPLIES = 2000
MAX_BYTES = 64 * 2**20  # for the steps of all applies; the newest apply is kept whatever its size
_TABLE = """
CREATE TABLE IF NOT EXISTS applies (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    cluster TEXT NOT NULL, revision TEXT NOT NULL, subject TEXT, author TEXT, command TEXT NOT NULL, by TEXT NOT NULL,
    began REAL NOT NULL, ended REAL, outcome TEXT NOT NULL,
    size INTEGER NOT NULL DEFAULT 0, steps TEXT NOT NULL DEFAULT '[]'
)"""


class History:
    def __init__(self) -> None:
        self.path = state_dir() / "history.sqlite3"

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with closing(sqlite3.connect(self.path, timeout=2)) as database, database:
                found = database.execute("PRAGMA user_version").fetchone()[0]
                if found > FORMAT:
                    raise LlmgwError(f"{self.path} was written by a later llmgw (format {found})")
                if not found:
                    database.execute(_TABLE)
                    database.execute(f"PRAGMA user_version = {FORMAT}")
                database.row_factory = sqlite3.Row
                yield database
        except (sqlite3.Error, OSError) as error:
            if getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise LlmgwError(f"{self.path} is damaged ({error}); move it away to begin a new history") from None
            raise LlmgwError(f"the history in {self.path} cannot be used: {error}") from None

    def begin(self, cluster: str, revision: str, commit: Commit | None, command: str, by: str) -> int:
        """Called with the lease held, so any other apply that is still open was cut off."""
        with self._open() as database:
            database.execute(
                "UPDATE applies SET outcome = 'interrupted' WHERE cluster = ? AND outcome = 'running'", [cluster]
            )
            values = cluster, revision, commit and commit.subject, commit and commit.author, command, by, time.time()
            columns = "cluster, revision, subject, author, command, by, began, outcome"
            return (
                database.execute(
                    f"INSERT INTO applies ({columns}) VALUES (?, ?, ?, ?, ?, ?, ?, 'running')", values
                ).lastrowid
                or 0
            )

    def end(self, id: int, outcome: str, steps: list[dict[str, Any]]) -> None:
        text = json.dumps(steps)
        with self._open() as database:
            values = time.time(), outcome, len(text), text, id
            database.execute("UPDATE applies SET ended = ?, outcome = ?, size = ?, steps = ? WHERE id = ?", values)
            newer = "SELECT id, COUNT(*) OVER later AS number, SUM(size) OVER later AS bytes FROM applies"
            newer += " WINDOW later AS (ORDER BY id DESC)"
            past = f"SELECT id FROM ({newer}) WHERE number > ? OR (bytes > ? AND number > 1)"
            database.execute(f"DELETE FROM applies WHERE id IN ({past})", [MAX_APPLIES, MAX_BYTES])

    def latest(self, number: int, id: int | None = None) -> list[dict[str, Any]]:
        if not self.path.exists():
            return []
        with self._open() as database:
            query = "SELECT * FROM applies WHERE ?1 IS NULL OR id = ?1 ORDER BY id DESC LIMIT ?2"
            rows = [{**row, "steps": json.loads(row["steps"])} for row in database.execute(query, [id, number])]
        return [{key: value for key, value in row.items() if key != "size"} for row in rows]
