"""The `llmgw` command. Results go to stdout; progress and errors go to stderr."""
