"""`plan(desired, snapshot)`: pure, deterministic, and the same for the command line, the controller and a dry run.

`plan.py` calls the stages in order, and each stage's signature says what it reads and what it returns. Two things are
handed on to be written to: the `Capacity`, on which a stage books and unbooks room, and the `PlanBuilder`, to which it
appends steps, waits and warnings.

    stage                reads                                 books  gives
    read_fleet           the config, the snapshot                     FleetState
    reclaim_nodes        Lending                                      the nodes that it drains in Slurm
    end_runs             runs, jobs, preempted runs            yes    EndedRuns
    plan_models          replica sets                          yes    the requests that fit nowhere
    plan_drains          hosts, replica sets                          the hosts with replicas that have nowhere to go
    load_adapters        replica sets
    start_runs           runs, EndedRuns                       yes
    follow_runs          runs, EndedRuns
    lend_nodes           Lending, the reclaimed nodes                 a Loan for each of Slurm's nodes
    set_up_slurm         the Slurm settings, hosts
    hold_gpus            Lending, the steps so far
    try_sleeping         replica sets                          undone the models that could not be woken
    report_nodes         hosts, the snapshot

`teardown.py` has the plans for `destroy` and `node drain`. `plan_state.py` runs the stages up to `plan_drains`.
`pool_demand.py` and `job_preemption.py` run those again with a change, a node lent or a job preempted, and keep the
change if the result is better.

Glossary:

    host        a node of the config together with what was observed of it
    GPU kind    GPUs that every workload treats alike: one class, one capability, the same labels
    replica     one running copy of a model, with a part on each of its nodes
    request     a replica that should be started
    allocation  the room that a replica or a job takes; a placement is the allocation found for a request

Invariants, which tests/planner/test_properties.py holds over generated fleets:

- In every order that `after` allows, no GPU is ever booked past its memory.
- No step touches an unreachable node.
- A rollout leaves every ready replica but one serving, and all of them where there is room.
- Planning and predicting by turns ends in a plan with no steps.
"""
