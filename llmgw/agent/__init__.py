"""What runs on a node: Python 3.9, the standard library and pynvml.

The agent (`server`) lives as long as one connection and answers one controller. It starts the other programs, which
`__main__` lists: a supervisor for each replica or trainer, a preparer that downloads and installs for a supervisor,
Slurm's setup, and the doctor's checks. These programs share only files. They plan nothing, and only check that a
requested step is still safe. A gateway also starts `tunnel`, over a connection of its own.

Every command starts an agent on every node, and most of that time goes to imports. So modules that a report does not
need are imported where they are used.
"""
