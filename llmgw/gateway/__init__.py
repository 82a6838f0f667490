"""One OpenAI endpoint for the fleet.

The event loop serves requests and never waits for a node. Threads hold the links to the agents and the cluster state,
and hand the loop what they learn. Planning, which says why a model is not there, is done in a child process.
"""
