"""The windows that a comparison runs on."""

import json
from collections.abc import Iterable, Iterator
from importlib.resources import files
from typing import NamedTuple

import torch
from torch import Tensor

from bitwright.calibrate.passages import encode, sample
from bitwright.errors import BitwrightError
from bitwright.text.chat import Chat, ChatError, Conversation
from bitwright.text.tokenizer import Tokenizer

WINDOWS, LENGTH = 16, 256
BUILT_IN = "the built-in sample"
KINDS = "prose", "code", "chat", "tools", "languages"

_READ_WHOLE = 2**23  # characters
_CHARACTERS_PER_TOKEN = 16  # more than any real text has
_BYTES_PER_CHARACTER = 12  # as text, and as ids in parts and joined


class Scored(NamedTuple):
    """Windows [count, length], what their text is called, and for the built-in sample each token's place in KINDS."""

    windows: Tensor
    text: str
    kinds: Tensor | None = None

    def only(self, part: slice) -> "Scored":
        return Scored(self.windows[part], self.text, None if self.kinds is None else self.kinds[part])


def built_in_texts(tokenizer: Tokenizer) -> list[str]:
    """A few thousand model-written tokens, of each of KINDS. Chats are in the model's template. Never calibrated on."""

    def rendered(line: str) -> str:
        try:
            return Chat(tokenizer.backend).render(Conversation(**json.loads(line)))
        except ChatError:  # a template that refuses it must not cost the figures
            return line

    def read(kind: str) -> str:
        if (plain := folder.joinpath(f"{kind}.txt")).is_file():
            return plain.read_text(encoding="utf-8")
        return "\n".join(map(rendered, folder.joinpath(f"{kind}.jsonl").read_text(encoding="utf-8").splitlines()))

    folder = files(__package__).joinpath("sample")
    return [f"{read(kind)}\n" for kind in KINDS]


def built_in_windows(tokenizer: Tokenizer, count: int | None, length: int, most: int = WINDOWS) -> Scored:
    each = [tokenizer.encode(text) for text in built_in_texts(tokenizer)]
    kinds = torch.cat([torch.full_like(tokens, index) for index, tokens in enumerate(each)])
    ids, labels = (spread_windows(own, count, length, BUILT_IN, most) for own in (torch.cat(each), kinds))
    return Scored(ids, BUILT_IN, labels)


def text_windows(
    text: Iterable[str], tokenizer: Tokenizer, count: int | None, length: int, name: str, room: int | None = None
) -> Tensor:
    """Evenly spaced windows of a text in pieces. Of a long text, only the passages that they open are tokenized.

    `room` is the memory that reading and tokenizing may take.
    """
    size, wanted = _CHARACTERS_PER_TOKEN * max(length, LENGTH), count or WINDOWS
    most = max(_READ_WHOLE, wanted * size)
    if room is not None and (affordable := max(_READ_WHOLE, room // _BYTES_PER_CHARACTER)) < most:
        text = _at_most(text, affordable, wanted, name)
    passages = sample(text, most, wanted, size)
    if len(passages) == 1:
        tokens = encode(tokenizer, passages[0], torch.int32)
    else:
        tokens = torch.cat([encode(tokenizer, passage, torch.int32)[:length].clone() for passage in passages])
    return spread_windows(tokens, count, length, name).long()


def _at_most(text: Iterable[str], characters: int, windows: int, name: str) -> Iterator[str]:
    """Pass the text on, and refuse it once it has more characters than the memory can hold."""
    for piece in text:
        characters -= len(piece)
        if characters < 0:
            raise BitwrightError(
                f"Cutting {windows:,} windows from a text as long as {name} needs more memory than there is. "
                "Ask for fewer --windows, give a shorter text, or raise --max-memory."
            )
        yield piece


def spread_windows(tokens: Tensor, count: int | None, length: int, name: str, most: int = WINDOWS) -> Tensor:
    """Evenly spaced windows from first token to last. By default up to `most`, as many as fit without overlap."""
    if len(tokens) < length:
        raise BitwrightError(f"There are {len(tokens)} tokens in {name}, fewer than --length {length}. Give more text.")
    starts = torch.linspace(0, len(tokens) - length, count or min(most, len(tokens) // length)).long()
    return tokens.unfold(0, length, 1)[starts.clamp_max(len(tokens) - length)]
