"""The planner's invariants, over seeded histories of edits, failures and plans that were cut short."""

import json
import os
import random
from collections import Counter, defaultdict
from dataclasses import replace

import pytest

from llmgw.config.schema import faults
from llmgw.model.codec import decode, encode
from llmgw.model.snapshot import Snapshot, State
from llmgw.model.steps.replicas import Start, Stop
from llmgw.planner.plan import plan
from llmgw.planner.predict import predict
from tests.support.generate import random_edit, random_site
from tests.support.offline import A100, H100, L40S, T4, Site

BATCH_COUNT = int(os.environ.get("LLMGW_TEST_BATCHES", "4"))
BATCHES = [0, *(pytest.param(batch, marks=pytest.mark.slow) for batch in range(1, BATCH_COUNT))]


def disturbed(rng, snapshot):
    now = snapshot.taken_at + rng.choice([0, 5, 70, 400])
    nodes = []
    for node in snapshot.nodes:
        if rng.random() < (0.05 if node.reachable else 0.4):
            node = replace(node, reachable=not node.reachable, silent_since=now)  # noqa: PLW2901
        failing = [r.live and node.reachable and rng.random() < 0.06 for r in node.replicas]
        replicas = [
            replace(r, state=State.FAILED, since=now) if fails else r
            for r, fails in zip(node.replicas, failing, strict=True)
        ]
        nodes.append(replace(node, replicas=tuple(replicas)))
    return replace(snapshot, taken_at=now, nodes=tuple(nodes))


def cut_short(rng, desired, snapshot, made):
    """As after Ctrl-C: some first steps are done, and the last start may not be ready yet."""
    steps = made.steps[: rng.randint(0, len(made.steps))]
    after = predict(desired, snapshot, replace(made, steps=steps))
    late = steps[-1].replica if steps and isinstance(steps[-1], Start) else None
    unready = {"state": State.STARTING, "ready_at": None}
    nodes = (
        replace(n, replicas=tuple(replace(r, **unready) if r.id == late else r for r in n.replicas))
        for n in after.nodes
    )
    return replace(after, nodes=tuple(nodes))


def moments(batch):
    for seed in range(batch * 40, batch * 40 + 40):
        rng = random.Random(seed)
        desired, snapshot = random_site(rng)
        for _ in range(10):
            made = plan(desired, snapshot)
            yield rng, desired, snapshot, made
            snapshot = (
                cut_short(rng, desired, snapshot, made) if rng.random() < 0.3 else predict(desired, snapshot, made)
            )
            snapshot = disturbed(rng, snapshot)
            for _ in range(rng.randint(0, 2)):
                desired = random_edit(rng, desired)


def ancestors(made):
    found = {}
    for step in made.steps:
        assert all(id < step.id for id in step.after)
        found[step.id] = {earlier for id in step.after for earlier in (id, *found[id])}
    return found


@pytest.mark.parametrize("batch", BATCHES)
def test_in_no_order_of_the_steps_is_a_gpu_overbooked(batch):
    for _, desired, snapshot, made in moments(batch):
        before = ancestors(made)
        for step in (step for step in made.steps if isinstance(step, Start)):
            seen, node = snapshot.node_named[step.node], desired.node_named[step.node]
            here = [other for other in made.steps if other.node == step.node]
            # The worst case for this start: it alone, and then with every start that does not wait for it.
            for index in step.gpus:
                rivals = [s for s in here if isinstance(s, Start) and index in s.gpus and step.id not in before[s.id]]
                for present in [step], rivals:
                    done = set().union(*(before[start.id] for start in present))
                    stopped = {s.replica for s in here if isinstance(s, Stop) and s.id in done}
                    shares = [r.share_mib for r in seen.replicas if r.live and index in r.gpus and r.id not in stopped]
                    shares += [start.share_mib for start in present]
                    gpu = seen.gpus[index]
                    assert not node.excludes(index, gpu.uuid)
                    if None in shares:
                        assert len(shares) == 1 and gpu.foreign_mib <= 1024
                    else:
                        assert sum(shares) + gpu.foreign_mib + node.reserve_mib <= gpu.memory_mib


@pytest.mark.parametrize("batch", BATCHES)
def test_no_step_touches_an_unreachable_node_and_all_have_reasons(batch):
    for _, desired, snapshot, made in moments(batch):
        assert all(snapshot.node_named[item.node].reachable for item in (*made.steps, *made.forget))
        assert all(
            desired.node_named[s.node].state == "ready" for s in made.steps if isinstance(s, Start) and not s.restored
        )
        data = json.loads(json.dumps(encode(made)))
        assert not faults("plan", data) and not faults("snapshot", json.loads(json.dumps(encode(snapshot))))
        assert decode(Snapshot, encode(snapshot)) == snapshot


def ready_ids(snapshot):
    parts = defaultdict(list)
    for node in snapshot.nodes:
        for replica in node.replicas:
            parts[replica.model, replica.id].append(node.reachable and replica.state is State.READY and replica.parts)
    return {key for key, found in parts.items() if all(found) and len(found) == found[0]}


@pytest.mark.parametrize("batch", BATCHES)
def test_a_rollout_keeps_its_floor_of_ready_replicas(batch):
    for _, desired, snapshot, made in moments(batch):
        before, ready = ancestors(made), ready_ids(snapshot)
        for model in desired.models:
            stops = [
                s for s in made.steps if isinstance(s, Stop) and (s.model, s.replica) in ready and s.model == model.name
            ]
            if any("preempted" in stop.reason or "drain_grace" in stop.reason for stop in stops):
                continue
            for stop in (stop for stop in stops if stop.standby):
                room = {(s.node, index) for s in stops if s.replica == stop.replica for index in s.gpus}
                assert room & {
                    (s.node, i)
                    for s in made.steps
                    if isinstance(s, Start) and s.replica == stop.room_for
                    for i in s.gpus
                }
            had = sum(name == model.name for name, _ in ready)
            floor = min(had, model.min_replicas) - any(stop.standby for stop in stops)
            # Each stop alone, and then with every stop that does not wait for it.
            for stop in stops:
                for taken in [stop], [other for other in stops if stop.id not in before[other.id]]:
                    done = {id for other in taken for id in (other.id, *before[other.id])}
                    up = {
                        s.replica for s in made.steps if isinstance(s, Start) and s.model == model.name and s.id in done
                    }
                    assert had + len(up) - len({other.replica for other in stops if other.id in done}) >= floor


@pytest.mark.parametrize("batch", BATCHES)
def test_plan_and_predict_reach_a_fixed_point_in_which_whatever_is_missing_has_a_reason(batch):
    for _, desired, start, _ in moments(batch):
        snapshot = start
        for _ in range(6):
            made = plan(desired, snapshot)
            snapshot = predict(desired, snapshot, made)
            if not made.steps and not any(wait.code == "starting" for wait in made.waiting):
                break
        else:
            pytest.fail(f"still planning {made.steps}")
        if all(node.reachable for node in snapshot.nodes):
            ready = Counter(name for name, _ in ready_ids(snapshot))
            for model in desired.models:
                assert ready[model.name] <= model.max_replicas
                assert ready[model.name] == model.min_replicas or any(wait.name == model.name for wait in made.waiting)


@pytest.mark.parametrize("batch", BATCHES)
def test_with_spread_a_replica_starts_beside_no_sibling_but_the_one_that_it_replaces(batch):
    for _, unspread, snapshot, _ in moments(batch):
        desired = replace(unspread, models=tuple(replace(model, spread=True) for model in unspread.models))
        steps = plan(desired, snapshot).steps
        starts, stopped = [s for s in steps if isinstance(s, Start)], {s.replica for s in steps if isinstance(s, Stop)}
        assert len({(start.model, start.node) for start in starts}) == len(starts)
        for start in starts:
            beside = {r.id for r in snapshot.node_named[start.node].replicas if r.live and r.model == start.model}
            assert beside <= {start.replaces, *stopped}


@pytest.mark.parametrize("batch", BATCHES)
def test_the_order_of_the_snapshot_changes_nothing(batch):
    for rng, desired, snapshot, made in moments(batch):

        def mixed(items, rng=rng):
            return tuple(rng.sample(items, len(items)))

        nodes = [
            replace(n, gpus=mixed(n.gpus), replicas=mixed(n.replicas), standby=mixed(n.standby)) for n in snapshot.nodes
        ]
        assert plan(desired, replace(snapshot, nodes=mixed(nodes))) == made


def shuffled(rng, value):
    if isinstance(value, dict):
        return {key: shuffled(rng, value[key]) for key in rng.sample(list(value), len(value))}
    if isinstance(value, list):
        return [shuffled(rng, item) for item in rng.sample(value, len(value))]
    return value


@pytest.mark.parametrize("seed", range(10))
def test_the_order_of_files_nodes_profiles_and_keys_changes_nothing(tmp_path, seed):
    rng, site = random.Random(seed), Site(tmp_path)
    for number in range(6):
        site.node(
            f"n{number}",
            *[rng.choice([T4, L40S, A100, H100])] * 2,
            labels={"a": "1", "b": "2"},
            env={"A": "1", "B": "2"},
        )
        profiles = [{"name": name, "gpu_memory_mib": rng.choice([None, 9000, 40000])} for name in "pq"]
        site.model(f"m{number}", rng.randint(1, 4), selector={"a": "1", "b": "2"}, profiles=profiles)
    first = site.plan().made
    site.cluster = shuffled(rng, site.cluster)
    site.models = {f"sub{rng.random()}/x": shuffled(rng, model) for model in site.models.values()}
    assert site.plan().made == first
