"""The fleet as a plan finds it: its hosts and GPUs, what is booked on them, and each model's replicas."""
