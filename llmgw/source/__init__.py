"""Where a config comes from: a folder, or a commit of a git repository."""
