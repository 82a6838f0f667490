"""The built-in trainer. Nodes get these files with each job, and run them in a Python that has torch.

`rows`, `examples` and `masks` need only the standard library, and the controller reads training data with them too.
"""
