"""Sample passages from a text of any size, and tokenize them, in bounded memory."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import SpooledTemporaryFile

import torch
from torch import Tensor

from bitwright.text.tokenizer import Tokenizer

#: A passage has this many characters.
PASSAGE = 16_384

#: Passages move from memory to a temporary file once they take this many bytes.
_IN_MEMORY = 2**24
#: Every passage within this many characters of the start may be chosen.
_ALL_KEPT = 2**30
#: About this many characters are tokenized at once, since a tokenizer holds hundreds of bytes for each token of a call.
_AT_ONCE = 2**16
#: Each part of a text is tokenized behind this many of the characters before it.
_CONTEXT = 64
_WORD_END = re.compile(r"[^\W_](?=[ \n。，])")


def spread(available: int, count: int) -> list[int]:
    """Return `count` indices below `available`, each from the middle of an equal share of them."""
    return [(2 * i + 1) * available // (2 * count) for i in range(count)]


def sample(pieces: Iterable[str], most: int, count: int, size: int = PASSAGE, folder: Path | None = None) -> list[str]:
    """Return the whole text if it has at most `most` characters, or else `count` passages from all over it.

    A passage has `size` characters. The text's length is known only at its end, so the passages wait in a temporary
    file in `folder`. Past the first billion characters, ever fewer of them are kept.
    """
    kept: list[int] = []
    ends = [0]  # Kept passage i lies between ends[i] and ends[i + 1] in the file.
    length = 0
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
        places = [bisect_right(kept, index) - 1 for index in spread(length // size, count)]
        return [read(place, place + 1) for place in places]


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
    """Yield the text in passages of `size` characters, and then the remainder, which may be empty."""
    pending = ""
    for piece in pieces:
        pending += piece
        whole = len(pending) - len(pending) % size
        yield from (pending[start : start + size] for start in range(0, whole, size))
        pending = pending[whole:]
    yield pending


def encode(tokenizer: Tokenizer, text: str, dtype: torch.dtype = torch.long) -> Tensor:
    """Return the tokens of a whole text, which is tokenized a part at a time.

    Parts meet at the end of a word. Each is encoded behind the text before it, since some tokenizers open with a space.
    """
    parts = [torch.empty(0, dtype=dtype)]
    start = 0
    while start < len(text):
        found = _WORD_END.search(text, start + _AT_ONCE, start + 4 * _AT_ONCE)
        end = found.end() if found else start + 4 * _AT_ONCE
        before = text[max(0, start - _CONTEXT) : start]
        tokens = tokenizer.encode(before + text[start:end])
        context_tokens = len(tokenizer.encode(before))
        parts.append(tokens[context_tokens:].to(dtype))
        start = end
    return torch.cat(parts)
