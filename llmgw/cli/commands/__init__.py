"""One module per command, with its `EXAMPLE`, `configure(parser)` and `run(args)`."""
