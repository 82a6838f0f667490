"""Turns a launch into a command line, downloading, installing and converting whatever it mentions."""
