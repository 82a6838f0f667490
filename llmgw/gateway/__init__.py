"""One endpoint for the fleet, for OpenAI's and Anthropic's clients.

The event loop serves requests and never waits for a node. Threads hold the links to the agents and the cluster state,
and pass what they learn to the event loop. A child process runs the planner, to explain why a model has no replica.

A request goes through `api` (HTTP routes), `auth` (API keys), `ledger` (limits and usage), `dispatch` (who answers),
`routing` (load balancing and the queue), `relay` (the proxy to an engine) and `answer` (the way back). `demand` says
how a request wakes a model that is scaled to zero, and `workers` how several processes share the work.
"""
