"""A job goes back to the queue for a replica that fits nowhere else, or for a job of a higher priority."""

from collections.abc import Callable, Mapping

from llmgw.model.steps.jobs import Cancel
from llmgw.model.steps.replicas import Start
from llmgw.planner.jobs.runs import RunState
from llmgw.planner.jobs.starting import book, in_order, place, wants_room
from llmgw.planner.plan_state import PlanState


def preempt_runs(plan_state: PlanState, replan: Callable[[Mapping[str, str]], PlanState]) -> PlanState:
    """Tries the plan with every run preempted, and then with only those whose GPUs a replica took in that trial."""
    gpus = {
        run.id: {(node.name, index) for node, trainer in run.current if trainer.live for index in trainer.gpus}
        for run in plan_state.fleet.runs.values()
    }
    reason = f"{plan_state.unplaced_models} needs its GPU"
    every_run = {run_id: reason for run_id, in_use in gpus.items() if in_use}
    if not every_run:
        return plan_state
    trial = replan(every_run)
    if len(trial.unplaced) >= len(plan_state.unplaced):
        return plan_state
    cancels = {step.id for step in trial.builder.steps if isinstance(step, Cancel)}
    starts = (step for step in trial.builder.steps if isinstance(step, Start) and not cancels.isdisjoint(step.after))
    taken = {(step.node, index) for step in starts for index in step.gpus}
    needed = {run_id: reason for run_id in every_run if gpus[run_id] & taken}
    fewer = trial if needed == every_run else replan(needed)
    return fewer if len(fewer.unplaced) < len(plan_state.unplaced) else trial


def preempt_for_jobs(plan_state: PlanState, replan: Callable[[Mapping[str, str]], PlanState]) -> PlanState:
    """Each queued job takes the place of as few runs as it can, of the lowest priority. It uses up `plan_state`."""
    capacity, ended, jobs = plan_state.fleet.capacity, plan_state.ended, in_order(plan_state.fleet.runs)
    running = [(job, run) for job, run in jobs if run.active and run.id not in ended.concluded]
    lowest = min((job.priority for job, _ in running), default=None)
    queued = [
        (job, run) for job, run in jobs if lowest is not None and job.priority > lowest and wants_room(job, run, ended)
    ]
    if not queued:
        return plan_state

    def set_running(run: RunState, runs: bool) -> None:
        for node, trainer in run.current:
            if allocation := ended.still_training.get((node.name, trainer.id)):
                (capacity.book if runs else capacity.unbook)(allocation)
                allocation.first_host.jobs.pop(run.id, None)
                allocation.first_host.jobs |= {run.id: (trainer.job, run.needs(trainer.rank))} if runs else {}

    preempted: dict[str, str] = {}
    for job, run in queued:
        lower = [other for each, other in running if each.priority < job.priority and other.id not in preempted]
        for other in lower:
            set_running(other, False)
        fits = place(job, run, capacity) is not None
        for other in lower:  # from the highest priority down, each stays if the job fits without its place
            set_running(other, True)
            if fits and not place(job, run, capacity):
                set_running(other, False)
                preempted[other.id] = f"the job {job.name} has a higher priority"
        if allocation := place(job, run, capacity):
            book(job, allocation, capacity)
    return replan({**plan_state.preempted_runs, **preempted})
