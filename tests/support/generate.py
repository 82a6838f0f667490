"""Random fleets, catalogs and edits, as values."""

from dataclasses import replace

from llmgw.model.desired import Desired, Model, Node, NodeState, Policy, Profile
from llmgw.model.gpus import GpuRequirement
from llmgw.model.slurm import Slurm, Window
from llmgw.model.snapshot import Snapshot
from llmgw.model.training import Job
from tests.support.offline import A100, H100, L40S, NOON, RTX3090, T4, seen_node


def random_profile(rng, name, priority):
    profile = Profile(
        name, "vllm", rng.choice(["hf://org/a", "hf://org/b"]), priority=priority, args=(str(rng.random()),)
    )
    if rng.random() < 0.1:
        return profile
    need = GpuRequirement(None, rng.choice([None, None, 8.0, 8.9]), rng.choice([None, None, 24, 40]))
    width = rng.choice([1, 1, 1, 2])
    limit = rng.choice([None, None, 5000, 12000, 30000])
    return replace(profile, need=need, gpus_per_node=width, tp=width, nodes=rng.choice([1] * 7 + [2]), share_mib=limit)


def random_model(rng, name):
    profiles = tuple(random_profile(rng, f"p{n}", -n) for n in range(rng.choice([1, 1, 2])))
    count = rng.randint(0, 4)
    return Model(name, profiles, (), count, count, rng.choice([0, 0, 1, 2]), rng.choice([{}, {}, {}, {"room": "x"}]))


def random_site(rng):
    nodes, seen = [], []
    for number in range(rng.randint(1, 7)):
        gpus = [
            gpu
            for gpu in rng.sample([T4, RTX3090, L40S, A100, H100], rng.choice([1, 1, 2]))
            for _ in range(rng.randint(0, 3))
        ]
        node = seen_node(f"n{number}", *gpus)
        seen.append(
            replace(node, gpus=tuple(replace(g, foreign_mib=rng.choice([0] * 6 + [500, 9000])) for g in node.gpus))
        )
        nodes.append(
            Node(node.name, node.name, labels={"room": rng.choice("xy")}, reserve_mib=rng.choice([0, 0, 2000]))
        )
    models = tuple(random_model(rng, f"m{number}") for number in range(rng.randint(1, 6)))
    policy = Policy(max_rollouts=rng.randint(1, 3), park_after=3)
    return Desired("test", tuple(nodes), models, policy), Snapshot(taken_at=NOON, nodes=tuple(seen))


def random_edit(rng, desired):
    nodes, models = list(desired.nodes), {model.name: model for model in desired.models}
    at, name = rng.randrange(len(nodes)), f"m{rng.randrange(7)}"
    model = models.get(name) or random_model(rng, name)
    match rng.randrange(9):
        case 0:
            models[name] = random_model(rng, name)
        case 1:
            models.pop(name, None)
        case 2 | 3:
            models[name] = replace(model, profiles=tuple(replace(p, args=(str(rng.random()),)) for p in model.profiles))
        case 4:
            count = rng.randint(0, 4)
            models[name] = replace(model, min_replicas=count, max_replicas=count, priority=rng.randint(0, 2))
        case 5 | 6:
            nodes[at] = replace(nodes[at], state=rng.choice([*NodeState, NodeState.READY]))
        case 7:
            nodes[at] = replace(nodes[at], excluded=rng.choice([(), ("0",)]), labels={"room": rng.choice("xy")})
        case 8:
            nodes = [replace(node, env={"EPOCH": str(rng.random())}) for node in nodes]
    return replace(desired, nodes=tuple(nodes), models=tuple(models[key] for key in sorted(models)))


def random_slurm(rng, desired):
    names = [node.name for node in desired.nodes]

    def some(odds):
        return tuple(name for name in members if rng.random() < odds)

    members = [name for name in names if rng.random() < 0.9]
    opens = 12 * 60 + rng.randint(-2, 4)  # the histories begin at noon
    window = Window(some(0.3), tuple(range(7)), opens, opens + rng.randint(1, 4), "UTC", reserve=rng.random() < 0.5)
    return Slurm(
        managed=False,
        nodes={name: name for name in members},
        lent=some(0.3),
        windows=(window,),
        pool=some(0.5),
        min_stay=30,
        requeue_after=rng.choice([None, 20]),
    )


def random_job_edit(rng, desired):
    jobs, name = dict(desired.job_named), f"j{rng.randrange(3)}"
    if name in jobs and rng.random() < 0.7:
        jobs[name] = rng.choice([None, *[replace(jobs[name], suspend=not jobs[name].suspend)] * 3])
    else:
        jobs[name] = Job(
            name,
            run=f"{name}-{rng.randrange(2**48):012x}",
            runtime="r",
            command=("train",),
            model=f"m{rng.randrange(3)}",
            serve=rng.random() < 0.5,
            share_mib=rng.choice([None, 4000, 20000]),
            num_nodes=rng.choice([1, 1, 2]),
            node=rng.choice([None, None, rng.choice(desired.nodes).name]),
        )
    return replace(desired, jobs=tuple(jobs[key] for key in sorted(jobs) if jobs[key]))
