"""A node's dealings with Slurm. `setup` and what it imports run as root, in a program of their own."""
