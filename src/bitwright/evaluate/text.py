"""The windows that a comparison runs on."""

from collections.abc import Iterable
from importlib.resources import files

import torch
from torch import Tensor

from bitwright.calibrate.passages import encode, sample
from bitwright.errors import BitwrightError
from bitwright.model.tokenizer import Tokenizer

WINDOWS, LENGTH = 16, 256
BUILT_IN = "the built-in sample"

_READ_WHOLE = 2**23  # characters
_CHARACTERS_PER_TOKEN = 16  # more than any real text has


def built_in_text() -> str:
    """A few thousand tokens of model-written prose, code, maths and other languages. Never used to calibrate."""
    return files(__package__).joinpath("sample.txt").read_text(encoding="utf-8")


def text_windows(text: Iterable[str], tokenizer: Tokenizer, count: int | None, length: int, name: str) -> Tensor:
    """Evenly spaced windows of a text in pieces. Of a long text, only the passages that they open are tokenized."""
    size, wanted = _CHARACTERS_PER_TOKEN * max(length, LENGTH), count or WINDOWS
    passages = sample(text, max(_READ_WHOLE, wanted * size), wanted, size)
    tokens = [encode(tokenizer, passage)[: length if len(passages) > 1 else None].clone() for passage in passages]
    return spread_windows(torch.cat(tokens), count, length, name)


def spread_windows(tokens: Tensor, count: int | None, length: int, name: str, most: int = WINDOWS) -> Tensor:
    """Evenly spaced windows from first token to last. By default up to `most`, as many as fit without overlap."""
    if len(tokens) < length:
        raise BitwrightError(f"There are {len(tokens)} tokens in {name}, fewer than --length {length}. Give more text.")
    starts = torch.linspace(0, len(tokens) - length, count or min(most, len(tokens) // length)).long()
    return torch.stack([tokens[start : start + length] for start in starts.clamp_max(len(tokens) - length).tolist()])
