"""Lending nodes to Slurm. The invariant: a node never holds a replica or a training job together with a Slurm job.

asked for   Slurm may have jobs there   llmgw has work there   phase
llmgw       no                                                 llmgw
llmgw       yes                                                reclaiming
Slurm                                   yes                    lending
Slurm       no, by llmgw's drain        no                     lending
Slurm       otherwise                   no                     lent
            cannot be told                                     unknown

On a node that lends only some GPUs, the invariant holds for each GPU. New work goes to a GPU that a placeholder job
holds, or to any that llmgw keeps while the node is drained and has no job. Work on a GPU that no placeholder job holds
keeps the node drained, until that GPU is held again or the work has left.
"""
