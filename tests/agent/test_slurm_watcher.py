from types import SimpleNamespace

from llmgw.agent.slurm import machine, watcher


def test_a_slurmd_that_is_about_to_start_is_not_reported_as_dead(tmp_path, monkeypatch):
    """`apply` would not wait for such a node, and would end without lending it."""
    now, joining = [100.0], tmp_path / "joining"
    monkeypatch.setattr(watcher.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(machine, "JOINING", joining)
    monkeypatch.setattr(machine, "just_booted", lambda: False)
    monkeypatch.setattr(machine, "slurmd_and_jobs", lambda: (False, set()))
    monkeypatch.setattr(machine, "state", lambda _: {"slurmd": True, "name": "a", "at": 0})
    monkeypatch.setattr(machine, "setup", lambda _: {})
    home = SimpleNamespace(records=tmp_path, cluster="test", clock=SimpleNamespace(now=lambda: 1))
    monkeypatch.setattr(watcher.claims, "notify_change", lambda _: None)
    slurm = watcher.SlurmWatcher(home)

    def error():
        slurm.refresh()
        return slurm.report().get("error")

    joining.touch()
    assert not error()
    joining.unlink()
    assert not error()
    now[0] += 10
    assert error().startswith("slurmd is not running")
