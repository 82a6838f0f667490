"""What the controller and the agent say to each other, and the rules that both must apply alike.

This package is sent to every node with the agent, so it needs only Python 3.9 and the standard library.

agent.py          the operations that an agent offers, with the types of their arguments and results
launch.py         what the controller sends to start a replica or a trainer
report.py         what a node reports about itself
slurm.py          the Slurm parts of requests and reports
cluster_state.py  the entries of the cluster state, and the rule that merges them
doctor.py         the requests and results of `llmgw doctor`
admission.py      whether a launch fits in a node's free VRAM
errors.py         refusals and their kinds
check.py          checks a received message against its type
framing.py        how messages are written to the connection
"""
