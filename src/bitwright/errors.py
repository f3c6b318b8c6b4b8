"""Bitwright raises these errors on purpose."""

from collections.abc import Iterable


class BitwrightError(Exception):
    """The input cannot be used. The message names the cause and the remedy; the command line exits with 2."""


class UnreachableError(BitwrightError):
    """A server could not be reached, or offline mode forbids asking it."""


class NotFiniteError(BitwrightError):
    """A model's stored weights, or the logits that they give, are NaN or infinite."""


class SourceChangedError(BitwrightError):
    """A file of the model was replaced while a job read it. No step may carry on after this error."""

    @classmethod
    def of(cls, location: str) -> "SourceChangedError":
        """Return the error for the file at this path or URL."""
        return cls(
            f"{location} has changed since it was first read, so the result would be of the old model, or a mix of "
            "two. Run the command again once nothing writes to the model, or name a copy of it."
        )


def refuse_all(problems: Iterable[str]) -> None:
    """Raise one error that lists these problems, if there are any. Each names its cause and its remedy."""
    found = list(dict.fromkeys(problems))
    if len(found) == 1:
        raise BitwrightError(found[0])
    if found:
        raise BitwrightError("\n- ".join([f"There are {len(found)} problems with the options.", *found]))
