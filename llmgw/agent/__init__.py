"""What runs on a node: Python 3.9, the standard library and pynvml.

The agent (`server`) lives as long as one connection and answers one controller. It starts the other programs, which
`__main__` lists: a supervisor for each replica or trainer, with a preparer that downloads and installs for it, Slurm's
setup, and the doctor's examination. They share only files, and decide nothing but whether a step is still safe.

Every command starts an agent on every node, and most of that time goes to imports. So what a report does not need is
imported where it is used.
"""
