"""The admission rule, as an agent applies it to a launch."""

import pytest

from llmgw.protocol.admission import IDLE_GPU_MIB, Vram, admit, is_idle
from llmgw.protocol.errors import ErrorKind, Refusal
from tests.support.launches import replica_launch


def refusal(launch, running=(), driver_error=None, **gpu):
    usual = {"memory_mib": 10_000, "foreign_mib": 0, "foreign_processes": [], "error": None}
    gpus = [{"index": index, "uuid": f"GPU-{index}", **usual, **gpu} for index in (0, 1)]
    try:
        admit(launch, running, lambda: {"gpus": gpus, "driver_error": driver_error})
    except Refusal as refused:
        return str(refused)
    return None


def on(*gpus, limit=None, **fields):
    return replica_launch(gpus=gpus, limit_mib=limit, **fields)


def job(run):
    return replica_launch() | {"replica": {"id": f"{run}.1", "run": "".join(run)}}  # a string of its own, as if parsed


@pytest.mark.parametrize(("first", "second"), [(None, None), (None, 100), (100, None)])
def test_a_whole_gpu_is_shared_with_nothing(first, second):
    taken = refusal(on(0, 1, limit=second), [on(1, limit=first)])
    assert taken == "GPU 1 is no longer free: a replica or a job is on it"
    assert not refusal(on(0, limit=second), [on(1, limit=first)])


def test_vram_limits_add_up_to_what_others_and_the_reserve_leave():
    running, desktop = [on(0, limit=3000), on(0, limit=2000)], {"foreign_mib": 1500, "foreign_processes": ["X", "Y"]}
    assert not refusal(on(0, limit=3000, reserve_mib=500), running, **desktop)
    too_much = refusal(on(0, limit=3001, reserve_mib=500), running, **desktop)
    assert too_much == "GPU 0 has 3000 MiB free now, and 3001 are needed; 1500 MiB are used by X, Y"
    assert refusal(on(0, limit=1), [on(0, limit=10_001)]) == "GPU 0 has 0 MiB free now, and 1 are needed"


def test_a_gpu_is_taken_whole_only_while_others_use_little_of_it():
    assert not refusal(on(0), foreign_mib=IDLE_GPU_MIB)
    used = refusal(on(0), foreign_mib=IDLE_GPU_MIB + 1)
    assert used == "GPU 0 is no longer free: 1025 MiB are used by other processes"


def test_a_gpu_that_is_broken_or_gone_is_refused_with_the_cause():
    assert refusal(on(0), error="it fell off the bus") == "GPU GPU-0 cannot be used: it fell off the bus"
    assert refusal(on(7), driver_error="the driver hangs") == "GPU GPU-7 cannot be used: the driver hangs"
    assert refusal(on(7)) == "GPU GPU-7 cannot be used: it is gone"


def test_a_download_takes_no_gpu():
    assert not refusal(on(0, prepare_only=True), [on(0)]) and not refusal(on(0), [on(0, prepare_only=True)])


def test_a_launch_without_gpus_does_not_wait_for_the_driver():
    admit(on(), [], lambda: pytest.fail("the GPUs were read"))


def test_a_node_trains_as_many_jobs_as_it_may():
    assert not refusal(job("j-1"), [job("j-1"), on(0)]) and not refusal(on(0), [job("j-1")])
    with pytest.raises(Refusal, match=r"^another job trains on this node$") as caught:
        admit(job("j-2"), [on(0), job("j-1")], None)
    assert caught.value.kind is ErrorKind.MOVED
    assert refusal(job("j-1"), [job("j-2")]) and not refusal(job("j-1") | {"max_jobs": 2}, [job("j-2")])


def test_a_gpu_is_idle_up_to_what_a_desktop_session_uses():
    assert is_idle(0) and is_idle(IDLE_GPU_MIB) and not is_idle(IDLE_GPU_MIB + 1)


def test_a_gpu_that_the_reserve_leaves_nothing_of_cannot_be_taken_whole():
    assert not refusal(on(0, reserve_mib=9_999)) and refusal(on(0, reserve_mib=10_000))
    assert refusal(on(0, reserve_mib=10_001))


def test_a_whole_booking_leaves_no_vram_free_even_on_a_gpu_that_had_none():
    for memory_mib, free in (10_000, 0), (0, -1):
        vram = Vram(memory_mib, 0, 0)
        vram.book(None)
        assert vram.free == free


def test_a_gpu_is_whole_again_only_once_every_booking_is_taken_back():
    vram = Vram(10_000, 0, 0)
    vram.book(1000), vram.book(2000), vram.unbook(1000)
    assert (vram.free, vram.whole) == (8000, False)
    vram.unbook(2000)
    assert (vram.free, vram.whole) == (10_000, True)
