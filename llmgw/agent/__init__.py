"""What runs on a node: Python 3.9, the standard library and pynvml.

It is three programs. The agent (`server`) lives as long as one connection and answers one controller. A supervisor
lives as long as one replica. A preparer downloads and installs for one supervisor. They share only files, and decide
nothing but whether a step is still safe.

Every command starts an agent on every node, and most of that time goes to imports. So what a report does not need is
imported where it is used.
"""
