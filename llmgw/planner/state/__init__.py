"""What the planner knows of the fleet: its capacity, and what should become of each replica."""
