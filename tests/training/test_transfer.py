import os
import tracemalloc

import pytest

from llmgw.agent.artifacts import PIECE_BYTES, ArtifactStore
from llmgw.control.transfer import InMemory, Local, fetch
from llmgw.model.errors import LlmgwError
from llmgw.protocol.errors import Refusal
from tests.support.tools import write_tree

FILES = {"big": os.urandom(20 * PIECE_BYTES + 5), "in/side": b"x", "empty": b""}


@pytest.fixture
def stores(tmp_path):
    first, second, target = (ArtifactStore(tmp_path / name) for name in ("first", "second", "target"))
    for store in first, second:
        store.seal("item", write_tree(tmp_path / "made", FILES))
    return first, second, target


def copy(sources, target, meter=lambda *_: None):
    list(fetch("item", [Local(store) for store in sources], Local(target), meter))
    return {name: (target.path("item") / name).read_bytes() for name in target.manifest("item")}


def test_a_transfer_that_was_interrupted_resumes_and_is_visible_only_when_complete(stores):
    first, _, target = stores

    def cut(done, total):
        if done > total / 2:
            raise LlmgwError("cut")

    with pytest.raises(LlmgwError):
        copy([first], target, cut)
    told = []
    assert target.items() == [] and copy([first], target, lambda done, _: told.append(done)) == FILES
    assert len(told) == 12 and told[0] > 10 * PIECE_BYTES


def test_a_damaged_piece_is_taken_from_the_other_copy_and_its_own_is_set_aside(stores):
    first, second, target = stores
    with (first.path("item") / "big").open("r+b") as file:
        os.pwrite(file.fileno(), b"damage", 3 * PIECE_BYTES)
    assert copy([first, second], target) == FILES
    assert first.items() == [] and "item.damaged is damaged" in first.damage()[0]
    assert copy([second], first) == FILES and first.damage() == []


def test_a_piece_that_is_damaged_on_its_way_is_refused(stores):
    first, _, target = stores
    target.begin("item", manifest := first.manifest("item"))
    with pytest.raises(Refusal, match="piece 3 of big in item does not have its digest"):
        target.put("item", "big", 3, b"damage", manifest["big"]["pieces"][3])


def test_an_artifact_that_is_made_anew_during_a_copy_is_not_taken_for_damaged(stores, tmp_path):
    first, _, target = stores
    with pytest.raises(LlmgwError, match="item has changed"):
        copy([first], target, lambda *_: first.seal("item", write_tree(tmp_path / "anew", {"big": b"x"})))
    assert copy([first], target) == {"big": b"x"}


def test_no_more_than_a_few_pieces_are_held_at_once(stores):
    tracemalloc.start()
    list(fetch("item", [Local(stores[0])], Local(stores[2]), lambda *_: None))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * PIECE_BYTES


@pytest.mark.parametrize("name", ["../out", "/etc/out", "a//b"])
def test_a_node_cannot_name_a_file_outside_the_artifact(tmp_path, name):
    with pytest.raises(LlmgwError, match="not a valid name for a file"):
        list(fetch("item", [InMemory({name: b"x"})], Local(ArtifactStore(tmp_path)), lambda *_: None))
