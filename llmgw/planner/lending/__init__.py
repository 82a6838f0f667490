"""Lending nodes to Slurm. The invariant: a node never holds a replica or a training job together with a Slurm job.

asked for   Slurm may have jobs there   llmgw has work there   phase
llmgw       no                                                 llmgw
llmgw       yes                                                reclaiming
Slurm                                   yes                    lending
Slurm       no, by llmgw's drain        no                     lending
Slurm       otherwise                   no                     lent
            cannot be told                                     unknown
"""
