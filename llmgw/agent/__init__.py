"""What runs on a node: Python 3.9, the standard library and pynvml.

It is three programs. The agent (`server`) lives as long as one connection and answers one controller. A supervisor
lives as long as one replica. A preparer downloads and installs for one supervisor. They share only files, and decide
nothing but whether a step is still safe.
"""
