import os
from types import SimpleNamespace

from llmgw.agent import job_queue
from tests.support.tools import write_tree


def test_only_a_replicas_own_files_are_deleted_whatever_its_engine_names_or_links(tmp_path):
    names = "output/a/made.png", "output/old.png", "output/new.png", "input/up-old.png", "input/fixed.png"
    scratch, outside = (
        write_tree(tmp_path / "scratch", dict.fromkeys(names, "")),
        write_tree(tmp_path / "out", {"x": ""}),
    )
    (scratch / "output/link").symlink_to(outside)
    for path in (scratch / "output/old.png", *scratch.glob("input/*"), outside / "x"):
        os.utime(path, (0, 0))
    named = ["output/a/made.png", "output/link/x", "output/../../out/x", str(outside / "x"), "output/absent"]
    job_queue.discard(SimpleNamespace(scratch=scratch), named, ["input/up-", "output/"])
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} == {"x", "new.png", "fixed.png"}
