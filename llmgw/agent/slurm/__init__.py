"""The node's side of Slurm. `setup` and the modules that it imports run as root, in a process of their own."""
