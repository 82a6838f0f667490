"""The kinds of step that a plan is made of, each with its wording and its predicted effect.

To add one, write its class and its `@predicts` function in a file here, give it a `@handles` function in
`control/steps`, and have the planner add it to plans. Rendering, saved plans and the executor need no change.
"""
