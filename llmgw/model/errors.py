"""The one exception that the command line shows without a traceback."""


class LlmgwError(Exception):
    """Something the user can fix. The message says what, and how."""

    def printed(self) -> str:
        return f"error: {self}"
