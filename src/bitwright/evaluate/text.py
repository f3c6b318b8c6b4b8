"""The windows that a comparison runs on."""

from importlib.resources import files

import torch
from torch import Tensor

from bitwright.errors import BitwrightError

WINDOWS, LENGTH = 16, 256
BUILT_IN = "the built-in sample"


def built_in_text() -> str:
    """A few thousand tokens of model-written prose, code, maths and other languages. Never used to calibrate."""
    return files(__package__).joinpath("sample.txt").read_text(encoding="utf-8")


def spread_windows(tokens: Tensor, count: int | None, length: int, name: str, most: int = WINDOWS) -> Tensor:
    """Evenly spaced windows from first token to last. By default up to `most`, as many as fit without overlap."""
    if len(tokens) < length:
        raise BitwrightError(f"There are {len(tokens)} tokens in {name}, fewer than --length {length}. Give more text.")
    starts = torch.linspace(0, len(tokens) - length, count or min(most, len(tokens) // length)).long()
    return torch.stack([tokens[start : start + length] for start in starts.clamp_max(len(tokens) - length).tolist()])
