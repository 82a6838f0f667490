BEGIN TRANSACTION;
CREATE TABLE applies (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    cluster TEXT NOT NULL, revision TEXT NOT NULL, subject TEXT, author TEXT, command TEXT NOT NULL, by TEXT NOT NULL,
    began REAL NOT NULL, ended REAL, outcome TEXT NOT NULL,
    size INTEGER NOT NULL DEFAULT 0, steps TEXT NOT NULL DEFAULT '[]'
);
INSERT INTO "applies" VALUES(1,'sample','folder-610e02941a8c3329',NULL,NULL,'apply','ops@node',1.79820706645618796351e+09,1.79820706729675102233e+09,'failed',790,'[{"id": 1, "action": "start", "node": "a", "after": [], "reason": "1 replica wanted, none running", "model": "bad", "replica": "bad-932024", "profile": "p", "gpus": [], "source": "/srv/llmgw-sample/tiny.gguf", "digest": "f0c27339828ffcaf", "definition": "d2f009a2825c3fdb", "result": "failed", "seconds": 0.68, "message": "bad-932024 on a: the engine exited with code 3", "last_lines": ["the stand-in is starting ", "out of memory, says the stand-in"]}, {"id": 2, "action": "start", "node": "a", "after": [], "reason": "1 replica wanted, none running", "model": "m", "replica": "m-0950b9", "profile": "p", "gpus": [], "source": "/srv/llmgw-sample/tiny.gguf", "digest": "a7222cb962dd5b98", "definition": "d2f009a2825c3fdb", "result": "done", "seconds": 0.8, "message": "", "last_lines": []}]');
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('applies',1);
COMMIT;
PRAGMA user_version = 1;
