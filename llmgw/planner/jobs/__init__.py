"""Training jobs, and the adapters that they make.

    run      a job as its digest fixes it, with one entry in the cluster state
    turn     one stay of a run on nodes. Suspending, lending and making room for a model each end a turn
    item     files on a node's shelf: a run's artifact under the run's id, and `<run>.<what>` while it has not ended

A run's entry is written before its trainers are started or stopped, so whatever a crash leaves is known by it.
"""
