"""Cut text into calibration windows, and hold others out."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor

from bitwright.errors import BitwrightError
from bitwright.model.blocks import Images
from bitwright.model.inventory import Inventory
from bitwright.model.tokenizer import Tokenizer

WINDOW = 512
MIN_TOKENS = 16
MIN_DEFAULT_TEXT = 512  # the least that is accepted in place of the default count
DEFAULT_TOKENS = 32_768
TOKENS_PER_EXPERT = 8_192
HELD_OUT_WINDOWS, HELD_OUT_LENGTH = 8, 256

_PASSAGE = 16_384  # characters


@dataclass(frozen=True)
class Windows:
    """Token ids [windows, length]."""

    calibration: Tensor
    held_out: Tensor | None = None
    #: Per calibration window, or empty where there is only text.
    images: tuple[Images, ...] = ()

    @property
    def sha256(self) -> str:
        digest = hashlib.sha256(self.calibration.numpy().astype("<i4").tobytes())
        for images in self.images:
            for name in sorted(images):
                digest.update(images[name].numpy().tobytes())
        return digest.hexdigest()


def default_tokens(inventory: Inventory) -> int:
    """Enough for the average expert to see TOKENS_PER_EXPERT."""
    sparsity = -(-inventory.experts // inventory.top_k) if inventory.experts else 1
    return max(DEFAULT_TOKENS, TOKENS_PER_EXPERT * sparsity)


def window_shape(tokens: int, longest: int) -> tuple[int, int]:
    """The fewest equal windows that hold as nearly `tokens` as possible."""
    count = -(-tokens // longest)
    return count, tokens // count


def cut_windows(documents: list[str], tokenizer: Tokenizer, tokens: int, longest: int, *, exact: bool) -> Windows:
    """Windows spread evenly over the text. Unless `exact`, a shorter text gives what it has."""
    stream = torch.cat([tokenizer.encode(text) for text in _passages(documents, 64 * max(tokens, DEFAULT_TOKENS))])
    if len(stream) < (tokens if exact else MIN_DEFAULT_TEXT):
        fewer = f", or ask for --tokens {len(stream)}" if len(stream) >= MIN_TOKENS else ""
        raise BitwrightError(f"The calibration text has only {len(stream):,} of {tokens:,} tokens. Give more{fewer}.")
    count, length = window_shape(min(tokens, len(stream)), longest)
    pool = stream[: len(stream) // length * length].view(-1, length).clone()
    if opening := tokenizer.opening:
        pool[:, 0] = opening[0]
    used = torch.zeros(len(pool), dtype=torch.bool)
    used[_spread(len(pool), count)] = True
    spare = pool[~used]
    if len(spare) < HELD_OUT_WINDOWS:
        return Windows(pool[used])
    return Windows(pool[used], spare[_spread(len(spare), HELD_OUT_WINDOWS), :HELD_OUT_LENGTH].contiguous())


def _spread(available: int, count: int) -> list[int]:
    return [(2 * i + 1) * available // (2 * count) for i in range(count)]


def _passages(documents: list[str], characters: int) -> list[str]:
    """The text as one piece, or, if it is far longer than needed, passages from all over it."""
    text = "\n\n".join(documents)
    if len(text) <= characters:
        return [text]
    return [text[i * _PASSAGE : (i + 1) * _PASSAGE] for i in _spread(len(text) // _PASSAGE, characters // _PASSAGE)]
