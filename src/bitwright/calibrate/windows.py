"""Cut text into calibration windows, and hold others out."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from bitwright.calibrate.passages import PASSAGE, encode, sample, sample_in_two_passes, spread
from bitwright.model.run.blocks import Images
from bitwright.model.run.examples import token_count
from bitwright.model.weights.inventory import Inventory
from bitwright.text.tokenizer import Tokenizer

WINDOW = 512
LONG_WINDOW = 1024
#: Windows are joined into longer ones only while at least this many remain.
LEAST_LONG_WINDOWS = 16
#: A text with at least this many tokens is accepted in place of the default count.
MIN_DEFAULT_TEXT = 512
DEFAULT_TOKENS = 32_768
#: The default text of a dense model with narrow matrices has only this many tokens.
NARROW_TOKENS = 20_480
TOKENS_PER_EXPERT = 8_192
TOKENS_PER_COLUMN = 12
LEAST_TOKENS_PER_COLUMN = 4
HELD_OUT_WINDOWS = 8
HELD_OUT_LENGTH = 256


@dataclass(frozen=True)
class Windows:
    """Windows are the token ids [windows, length] to calibrate on, and others that are held out to validate on.

    For a model with a readout, each window is one example, as model/run/examples.py describes.
    """

    calibration: Tensor
    held_out: Tensor | None = None
    #: The image inputs of each calibration window. This is empty where there is only text.
    images: tuple[Images, ...] = ()

    @property
    def tokens(self) -> int:
        """Return the number of calibration tokens."""
        return token_count(self.calibration)

    @property
    def sha256(self) -> str:
        """Return a hash of the calibration tokens and images. The held-out tokens are not part of it."""
        digest = hashlib.sha256(self.calibration.numpy().astype("<i4").tobytes())
        for images in self.images:
            for name in sorted(images):
                digest.update(images[name].numpy().tobytes())
        return digest.hexdigest()


def default_tokens(inventory: Inventory) -> int:
    """Return the default number of calibration tokens, with which the average expert sees TOKENS_PER_EXPERT."""
    sparsity = -(-inventory.experts // inventory.top_k) if inventory.experts else 1
    return max(DEFAULT_TOKENS, TOKENS_PER_EXPERT * sparsity)


def default_text_tokens(inventory: Inventory, *, is_max_effort: bool = False) -> int:
    """Return the number of tokens of the default text, which follows the columns of the model's widest matrix.

    Each column gets at least LEAST_TOKENS_PER_COLUMN. Below max effort, a dense model gets only NARROW_TOKENS if that
    gives each column TOKENS_PER_COLUMN.
    """
    widest = max(input_group[0].shape[-1] for input_group in inventory.input_groups().values())
    if not inventory.experts and not is_max_effort and TOKENS_PER_COLUMN * widest <= NARROW_TOKENS:
        return min(NARROW_TOKENS, default_tokens(inventory))
    return max(default_tokens(inventory), LEAST_TOKENS_PER_COLUMN * widest // LONG_WINDOW * LONG_WINDOW)


def window_shape(tokens: int, longest: int) -> tuple[int, int]:
    """Return (count, length) of the fewest equal windows, none over `longest`, that come closest to `tokens`."""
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
    """Return the tokens of a text, or of passages from all over it if it is far longer than `tokens` needs.

    A long text waits in a temporary file in `folder`, unless `first_pass` gives the same text to be measured first.
    """
    most_characters = 64 * max(tokens, DEFAULT_TOKENS)
    if first_pass is None:
        passages = sample(text, most_characters, most_characters // PASSAGE, folder=folder)
    else:
        passages = sample_in_two_passes(first_pass, text, most_characters, most_characters // PASSAGE)
    return torch.cat([encode(tokenizer, passage) for passage in passages])


def even_shares(count: int, available: list[int]) -> list[int]:
    """Share `count` windows equally among sources. Where one has too few `available`, the others make up for it."""
    shares = [0] * len(available)
    smallest_first = sorted(range(len(available)), key=lambda source: available[source])
    for served, source in enumerate(smallest_first):
        equal_share = (count - sum(shares)) // (len(available) - served)
        shares[source] = min(available[source], equal_share)
    return shares


def cut_windows(stream: Tensor, count: int, length: int, opening: list[int]) -> Windows:
    """Cut `count` windows from evenly spread places in a stream of tokens, and hold out some of the rest.

    A stream that is shorter than one window is repeated. If the tokenizer has `opening` tokens, such as BOS, the first
    of them replaces the first token of each window.
    """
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
    """Join neighbouring windows [windows, length] in pairs, repeatedly, up to `longest` tokens.

    In short windows, attention never has many keys to confuse.
    """
    while len(ids) % 2 == 0 and len(ids) >= 2 * LEAST_LONG_WINDOWS and 2 * ids.shape[1] <= longest:
        ids = ids.view(len(ids) // 2, -1)
    return ids


def joined(parts: list[Windows]) -> Windows:
    """Concatenate the windows of several sources. Hold out as many as one source does, spread over all of them."""
    images: list[Images] = []
    for part in parts:
        images += part.images or [{} for _ in part.calibration]
    held_out = None
    candidates = [part.held_out for part in parts if part.held_out is not None]
    if candidates:
        pool = torch.cat(candidates)
        held_out = pool[spread(len(pool), len(candidates[0]))]
    calibration = torch.cat([part.calibration for part in parts])
    return Windows(calibration, held_out, tuple(images) if any(images) else ())
