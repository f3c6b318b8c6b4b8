"""The errors that Bitwright raises on purpose."""


class BitwrightError(Exception):
    """Unusable input. The message names the cause and the remedy; the command line exits with 2."""


class UnreachableError(BitwrightError):
    """A server could not be reached, or offline mode forbids asking it."""
