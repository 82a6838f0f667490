"""Slurm's own spellings, as its releases from 20.02 to 26.05 print them."""

from types import SimpleNamespace

import pytest

from llmgw.agent.nvml import Gpu
from llmgw.agent.slurm import fields, gres
from llmgw.agent.slurm.demand import can_run, has_features
from llmgw.agent.slurm.site import Site
from llmgw.protocol.errors import Refusal


def test_a_host_list_is_spelled_out_in_its_order():
    assert fields.hosts("g[09-10,3],head,r[1-2]n[1,2]") == ("g09", "g10", "g3", "head", "r1n1", "r1n2", "r2n1", "r2n2")


@pytest.mark.parametrize(
    "text, counts",
    [
        ("gpu:4", [("", 4)]),
        ("gpu:a100:4(S:0-1),mps:400,gpu:2080ti:2(S:0,1)", [("a100", 4), ("2080ti", 2)]),
        ("gpu:3090:2", [("3090", 2)]),
        ("gres:gpu", [("", 1)]),
        ("gres/gpu:t4:3,gres/shard:2", [("t4", 3)]),
        ("gres/gpu=2,cpu=4", [("", 2)]),
        ("gpumem:16G", []),
    ],
)
def test_gpus_are_counted_by_type(text, counts):
    assert fields.gpu_counts(text) == counts


def test_allocated_gpus_are_told_by_index():
    assert fields.gpu_indexes("gpu:a100:0(IDX:N/A),gpu:t4:3(IDX:1-2,5),shard:0(0/4)") == dict.fromkeys([1, 2, 5], "t4")
    assert fields.gpu_indexes("gpu:(null):1(IDX:0)") == fields.gpu_indexes("gpu(IDX:0)") == {0: ""}


@pytest.mark.parametrize(
    "constraint, holds",
    [
        ("", True),
        ("x&y", True),
        ("x&z", False),
        ("z|y", True),
        ("z&(x|y)", False),
        ("(z|x)&y", True),
        ("[z*1&x*2]", True),
    ],
)
def test_a_constraint_is_read_from_left_to_right(constraint, holds):
    assert has_features(constraint, ["x", "y"]) == holds


@pytest.mark.parametrize(
    "asks, lent, fits",
    [
        ({}, None, True),
        ({"Partition": "down"}, None, False),
        ({"Partition": "cpu,gpu"}, None, True),
        ({"ReqNodeList": "b", "NumNodes": "2-2"}, None, True),
        ({"TresPerNode": "gres/gpu:h100:1"}, None, False),
        ({"TresPerJob": "gres:gpu:h100:1"}, None, False),
        ({"TresPerNode": "gres/gpu:4"}, 2, False),
        ({"MinMemoryNode": "3G"}, None, True),
        ({"MinMemoryNode": "3G"}, 2, False),
        ({"MinCPUsNode": "32"}, None, False),
        ({"Reservation": "course"}, None, False),
    ],
)
def test_a_pending_job_counts_only_for_a_node_that_it_could_use(asks, lent, fits):
    node = {"NodeName": "a", "Partitions": "gpu,down", "Gres": "gpu:a100:4", "CPUTot": "16", "RealMemory": "4000"}
    partitions = {"gpu": {"State": "UP"}, "down": {"State": "DOWN"}}
    client = SimpleNamespace(partitions=partitions, reservations="ReservationName=course\n   Nodes=b\n")
    assert can_run({"Partition": "gpu", **asks}, node, lent, client) == fits


GPUS = [Gpu(index, f"GPU-{index}", minor=minor) for index, minor in enumerate([2, 0, 1])]


@pytest.mark.parametrize(
    "conf, declared, order",
    [
        ("NodeName=a,b Name=gpu File=/dev/nvidia[0-2]\nNodeName=c Name=gpu File=/dev/nvidia9", "gpu:3", [1, 2, 0]),
        ("name=gpu file=/dev/nvidia2 # the last\nName=gpu File=/dev/nvidia0", "gpu:2", [0, 1]),
        (
            "Name=gpu Type=x File=/dev/nvidia0\nName=gpu Type=y File=/dev/nvidia1\nInclude more",
            "gpu:x:2,gpu:y:1",
            [1, 0, 2],
        ),
        ("AutoDetect=nvml", "gpu:a100:3(S:0)", [0, 1, 2]),
        ("AutoDetect=nvidia", "gpu:3", [1, 2, 0]),
        ("NodeName=a AutoDetect=off Name=gpu File=/dev/nvidia[1-2]\nAutoDetect=nvml", "gpu:2", [2, 0]),
        ("AutoDetect=nvml", "gpu:1g.10gb:7", None),
        ("Name=gpu Count=3", "gpu:3", None),
    ],
)
def test_slurms_indexes_follow_from_gres_conf_or_are_refused(tmp_path, conf, declared, order):
    (tmp_path / "gres.conf").write_text(conf)
    (tmp_path / "more").write_text("Name=gpu Type=x File=/dev/nvidia2")
    node = {"NodeName": "a", "Gres": declared}
    if order:
        assert gres.uuids_by_index(node, tmp_path, GPUS) == [f"GPU-{index}" for index in order]
    else:
        with pytest.raises(Refusal, match="does not tell which"):
            gres.uuids_by_index(node, tmp_path, GPUS)


@pytest.mark.parametrize(
    "settings, partition, is_at_risk",
    [
        ({}, {}, True),
        ({"SuspendTime": "INFINITE"}, {}, False),
        ({"SuspendTime": "INFINITE"}, {"SuspendTime": "600"}, True),
        ({}, {"SuspendTime": "INFINITE"}, False),
        ({"SuspendExcNodes": "n[1-4]"}, {}, False),
        ({"SuspendExcNodes": "n[1-4]:2"}, {}, True),
        ({"SuspendExcParts": "gpu"}, {}, False),
        ({"SuspendExcStates": "DOWN,DRAIN"}, {}, False),
    ],
)
def test_power_saving_is_warned_of_unless_it_spares_the_node(settings, partition, is_at_risk):
    config = {"SuspendProgram": "/sbin/off", "SuspendTime": "600 sec", **settings}
    client = SimpleNamespace(config=config, partitions={"gpu": partition})
    [note] = Site(client, {"NodeName": "n1", "Partitions": "gpu"}, managed=False).power_saving()
    assert bool(note["fix"]) == is_at_risk
