"""Training jobs, and the adapters that they make.

    run       a job as its digest fixes it, with one entry in the cluster state
    turn      one stay of a run on nodes. Suspending, lending and preemption by a model each end a turn
    artifact  files that a node keeps: a run's result under the run's id, and `<run>.<what>` until the run has ended

A run's entry is written before its trainers are started or stopped, so the entry accounts for whatever a crash leaves.
"""
