"""The node's end of a relay. protocol/downloads.py says what that is."""
