"""Plans, states and progress, as people read them."""
