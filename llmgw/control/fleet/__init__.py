"""The controller's connection to the fleet: a session with each node, the lease, and the cluster state."""
