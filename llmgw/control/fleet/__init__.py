"""What a controller holds of the fleet: a session with each node, the lease, and the cluster state."""
