"""Cut text into calibration windows, and hold others out."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from bitwright.calibrate.passages import PASSAGE, encode, sample, sample_in_two_passes, spread
from bitwright.model.run.blocks import Images
from bitwright.model.weights.inventory import Inventory
from bitwright.text.tokenizer import Tokenizer

WINDOW, LONG_WINDOW = 512, 1024
LEAST_LONG_WINDOWS = 16
MIN_TOKENS = 16
MIN_DEFAULT_TEXT = 512  # the least that is accepted in place of the default count
DEFAULT_TOKENS, NARROW_TOKENS = 32_768, 20_480
TOKENS_PER_EXPERT, TOKENS_PER_COLUMN = 8_192, 12
HELD_OUT_WINDOWS, HELD_OUT_LENGTH = 8, 256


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


def own_tokens(inventory: Inventory) -> int:
    """Of the default text: fewer where that still gives every column of a dense model TOKENS_PER_COLUMN."""
    widest = max(input_group[0].shape[-1] for input_group in inventory.input_groups().values())
    narrow = not inventory.experts and TOKENS_PER_COLUMN * widest <= NARROW_TOKENS
    return min(NARROW_TOKENS, default_tokens(inventory)) if narrow else default_tokens(inventory)


def window_shape(tokens: int, longest: int) -> tuple[int, int]:
    """The fewest equal windows that hold as nearly `tokens` as possible."""
    count = -(-tokens // longest)
    return count, tokens // count


def token_stream(
    text: Iterable[str],
    tokenizer: Tokenizer,
    tokens: int,
    folder: Path | None = None,
    *,
    first_pass: Iterable[str] | None = None,
) -> Tensor:
    """The tokens of a text, or, if it is far longer than is needed for `tokens`, of passages from all over it.

    A long text waits in a temporary file in `folder`, unless `first_pass` gives the same text to be measured first.
    """
    most = 64 * max(tokens, DEFAULT_TOKENS)
    if first_pass is None:
        passages = sample(text, most, most // PASSAGE, folder=folder)
    else:
        passages = sample_in_two_passes(first_pass, text, most, most // PASSAGE)
    return torch.cat([encode(tokenizer, passage) for passage in passages])


def even_shares(count: int, available: list[int]) -> list[int]:
    """Windows for each source: equally many, but that the others make up for one that runs out."""
    shares = [0] * len(available)
    for left, source in zip(
        range(len(shares), 0, -1), sorted(range(len(shares)), key=available.__getitem__), strict=True
    ):
        shares[source] = min(available[source], (count - sum(shares)) // left)
    return shares


def cut_windows(stream: Tensor, count: int, length: int, opening: list[int]) -> Windows:
    """Windows spread evenly over the tokens. Too few for one window are repeated."""
    stream = stream.repeat(-(-length // len(stream)))
    pool = stream[: len(stream) // length * length].view(-1, length)
    if opening:
        pool[:, 0] = opening[0]
    used = torch.zeros(len(pool), dtype=torch.bool)
    used[spread(len(pool), count)] = True
    spare = pool[~used]
    if len(spare) < HELD_OUT_WINDOWS:
        return Windows(pool[used])
    return Windows(pool[used], spare[spread(len(spare), HELD_OUT_WINDOWS), :HELD_OUT_LENGTH].contiguous())


def lengthened(ids: Tensor, longest: int) -> Tensor:
    """Neighbouring windows run on into each other. In short ones, attention never has many keys to confuse."""
    while not len(ids) % 2 and len(ids) >= 2 * LEAST_LONG_WINDOWS and 2 * ids.shape[1] <= longest:
        ids = ids.view(len(ids) // 2, -1)
    return ids


def joined(parts: list[Windows]) -> Windows:
    """The windows of all, and as many held out as one has, from all that have some."""
    images = tuple(own for part in parts for own in part.images or [{} for _ in part.calibration])
    spare = [part.held_out for part in parts if part.held_out is not None]
    held_out = torch.cat(spare)[spread(sum(map(len, spare)), len(spare[0]))] if spare else None
    return Windows(torch.cat([part.calibration for part in parts]), held_out, images if any(images) else ())
