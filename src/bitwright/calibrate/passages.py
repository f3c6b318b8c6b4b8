"""Passages from a text of any size, and their tokens, in bounded memory."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import SpooledTemporaryFile

import torch
from torch import Tensor

from bitwright.text.tokenizer import Tokenizer

PASSAGE = 16_384  # characters

_IN_MEMORY, _ALL_KEPT = 2**24, 2**30
_AT_ONCE, _CONTEXT = 2**16, 64  # a tokenizer holds hundreds of bytes for each token of a call
_WORD_END = re.compile(r"[^\W_](?=[ \n。，])")


def spread(available: int, count: int) -> list[int]:
    return [(2 * i + 1) * available // (2 * count) for i in range(count)]


def sample(pieces: Iterable[str], most: int, count: int, size: int = PASSAGE, folder: Path | None = None) -> list[str]:
    """The whole text if it has at most `most` characters, or else `count` passages of `size` from all over it.

    Its length is known only at its end, so the passages wait in a temporary file in `folder`. Past the first billion
    characters, ever fewer of them do.
    """
    kept, ends, length = list[int](), [0], 0
    with SpooledTemporaryFile(_IN_MEMORY, dir=str(folder) if folder else None) as spool:
        for index, passage in enumerate(_cut(pieces, size)):
            if _is_kept(index, length, most):
                kept.append(index)
                ends.append(ends[-1] + spool.write(passage.encode()))
            length += len(passage)

        def read(first: int, last: int) -> str:
            spool.seek(ends[first])
            return spool.read(ends[last] - ends[first]).decode()

        if length <= most:
            return [read(0, len(kept))]
        return [read(end - 1, end) for end in (bisect_right(kept, index) for index in spread(length // size, count))]


def sample_in_two_passes(first: Iterable[str], second: Iterable[str], most: int, count: int) -> list[str]:
    """Give what `sample` would, without a temporary file, from two readings of the same text."""
    kept: list[int] = []
    length = 0
    for index, passage in enumerate(_cut(first, PASSAGE)):
        if _is_kept(index, length, most):
            kept.append(index)
        length += len(passage)
    if length <= most:
        return ["".join(second)]
    chosen = [kept[bisect_right(kept, index) - 1] for index in spread(length // PASSAGE, count)]
    wanted = set(chosen)
    passages = {index: passage for index, passage in enumerate(_cut(second, PASSAGE)) if index in wanted}
    return [passages[index] for index in chosen if index in passages]


def _is_kept(index: int, characters_before: int, most: int) -> bool:
    """Return whether a passage may be chosen. Far into a very long text, only every so many may."""
    return index % (1 + characters_before // max(_ALL_KEPT, 2 * most)) == 0


def _cut(pieces: Iterable[str], size: int) -> Iterator[str]:
    held = ""
    for piece in pieces:
        held += piece
        whole = len(held) - len(held) % size
        yield from (held[start : start + size] for start in range(0, whole, size))
        held = held[whole:]
    yield held


def encode(tokenizer: Tokenizer, text: str, dtype: torch.dtype = torch.long) -> Tensor:
    """The tokens of the whole text, made a part at a time.

    Parts meet at the end of a word. Each is encoded behind the text before it, since some tokenizers open with a space.
    """
    parts, start = [torch.empty(0, dtype=dtype)], 0
    while start < len(text):
        found = _WORD_END.search(text, start + _AT_ONCE, start + 4 * _AT_ONCE)
        end = found.end() if found else start + 4 * _AT_ONCE
        before = text[max(0, start - _CONTEXT) : start]
        parts.append(tokenizer.encode(before + text[start:end])[len(tokenizer.encode(before)) :].to(dtype))
        start = end
    return torch.cat(parts)
