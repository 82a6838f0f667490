"""The controller's end of the relays. protocol/downloads.py says what they are."""
