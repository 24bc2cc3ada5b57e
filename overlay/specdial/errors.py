"""The one error that specdial shows to people."""


class SpecdialError(ValueError):
    """Its message names the cause and the way out, so it is printed without a traceback."""
