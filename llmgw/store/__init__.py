"""The state directory: what a controller keeps on its own disk. Losing it changes no plan."""
