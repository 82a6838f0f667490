"""What runs in an engine's Python on a node. The only package that imports torch or peft; it imports none of ours."""
