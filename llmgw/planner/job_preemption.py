"""Models come first: a job goes back to the queue if a replica that fits nowhere else would get its GPU."""

from collections.abc import Callable, Mapping

from llmgw.model.steps.jobs import Cancel
from llmgw.model.steps.replicas import Start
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
