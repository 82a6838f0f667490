"""`plan(desired, snapshot)`: pure, deterministic, and the same for the command line, the controller and a dry run.

Glossary:

    host    a node of the config together with what was seen of it
    slot    a GPU, with what is booked on it
    kind    slots that every profile treats alike: one class, one capability, the same labels
    unit    a replica that exists, with all its parts
    want    a replica that should be started
    claim   the room that a unit or a want takes on the board

Invariants, which tests/planner/test_properties.py holds over generated fleets:

- In every order that `after` allows, no GPU is ever booked past its memory.
- No step touches an unreachable node.
- A rollout leaves every ready replica but one serving, and all of them where there is room.
- Planning and predicting by turns ends in a plan with no steps.
"""
