"""One OpenAI endpoint for the fleet.

The event loop serves requests and never waits for a node. Threads hold the links to the agents and the cluster state,
and pass what they learn to the event loop. A child process runs the planner, to explain why a model has no replica.

A request goes through `api` (HTTP routes), `auth` (API keys and rate limits), `routing` (load balancing and the queue)
and `relay` (the proxy to an engine). `demand` says how a request wakes a model that is scaled to zero.
"""
