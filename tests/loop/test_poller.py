"""What the controller and the gateway take from a config folder that is being written."""

from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from llmgw.config.load import load
from llmgw.control.loop.poller import ConfigPoller
from llmgw.source.origin import Origin


@pytest.mark.parametrize("half_written", [None, "", "name: m\nprofiles: ["], ids=["missing", "empty", "cut short"])
def test_a_folder_that_is_read_half_written_is_read_again(live, tmp_path, half_written):
    folder = live.node().model().write()
    whole, expected = (folder / "catalog/m.yaml").read_text(), load(folder)
    caught = iter([False, False, True])

    def read(_cache):
        (folder / "catalog/m.yaml").write_text(whole)
        if next(caught, False):
            (folder / "catalog/m.yaml").unlink()
            if half_written is not None:
                (folder / "catalog/m.yaml").write_text(half_written)
        return Origin(str(folder)).read(tmp_path)

    poller, tips = ConfigPoller(SimpleNamespace(is_git=False, read=read), tmp_path, 3600), SimpleQueue()
    poller.on_change = lambda: tips.put(poller.tip)
    poller.start()
    for _ in range(4):
        assert tips.get(timeout=30).desired == expected
        poller.wake()
