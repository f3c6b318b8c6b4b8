"""The windows that a comparison runs on."""

import json
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from typing import NamedTuple

import torch
from torch import Tensor

from bitwright.calibrate.passages import encode, sample
from bitwright.errors import BitwrightError
from bitwright.text.chat import Chat, ChatError, Conversation
from bitwright.text.tokenizer import Tokenizer

#: By default a comparison has up to so many windows, of so many tokens.
WINDOWS = 16
LENGTH = 256
BUILT_IN = "the built-in sample"
LONG_SAMPLE = "the long built-in sample"
#: An output that was scored on the long sample has that text under this name.
EVALUATION_FILE = "evaluation.txt"
KINDS = "prose", "code", "chat", "tools", "languages"

#: A text of up to so many characters is tokenized whole.
_READ_WHOLE = 2**23
#: This is more than any real text has.
_CHARACTERS_PER_TOKEN = 16
#: A character is held as text, and as ids both in parts and joined.
_BYTES_PER_CHARACTER = 12


class ScoredExample(NamedTuple):
    """The texts of one window, for a model with a readout. A reranker's pairs with the same query are one `group`."""

    texts: tuple[str, ...]
    group: int


class Scored(NamedTuple):
    """Windows [count, length], what their text is called, and for the built-in sample each token's place in KINDS."""

    windows: Tensor
    text: str
    kinds: Tensor | None = None
    examples: Sequence[ScoredExample] = ()

    def only(self, part: slice) -> "Scored":
        """Return some of the windows, or some of the groups of examples."""
        if not self.examples:
            return Scored(self.windows[part], self.text, None if self.kinds is None else self.kinds[part])
        groups = sorted({example.group for example in self.examples})[part]
        kept = [index for index, example in enumerate(self.examples) if example.group in groups]
        return Scored(self.windows[kept], self.text, examples=[self.examples[index] for index in kept])

    def for_runtime(self, batch: slice) -> Tensor | list[tuple[str, ...]]:
        """Return a batch of windows, or the texts of its examples, so that a runtime's own tokenizer is tried too."""
        return [example.texts for example in self.examples[batch]] if self.examples else self.windows[batch]


def built_in_texts(tokenizer: Tokenizer, *, more: bool = False) -> list[str]:
    """Return the built-in sample, with a model-written text for each of KINDS. Calibration never uses it.

    It has a few thousand tokens, and `more` has about four times as many. Its chats are
    rendered in the model's template.
    """
    folder = files(__package__).joinpath("sample/more" if more else "sample")

    def rendered(line: str) -> str:
        try:
            return Chat(tokenizer.backend).render(Conversation(**json.loads(line)))
        except ChatError:  # A template that refuses a chat must not prevent the comparison.
            return line

    def read(kind: str) -> str:
        plain = folder.joinpath(f"{kind}.txt")
        if plain.is_file():
            return plain.read_text(encoding="utf-8")
        return "\n".join(map(rendered, folder.joinpath(f"{kind}.jsonl").read_text(encoding="utf-8").splitlines()))

    return [f"{read(kind)}\n" for kind in KINDS]


def built_in_windows(tokenizer: Tokenizer, count: int | None, length: int, most: int = WINDOWS) -> Scored:
    """Return evenly spaced windows of the built-in sample, with each token's kind of text."""
    texts = [tokenizer.encode(text) for text in built_in_texts(tokenizer)]
    kinds = [torch.full_like(tokens, index) for index, tokens in enumerate(texts)]
    windows = spread_windows(torch.cat(texts), count, length, BUILT_IN, most)
    return Scored(windows, BUILT_IN, spread_windows(torch.cat(kinds), count, length, BUILT_IN, most))


def long_windows(tokenizer: Tokenizer, length: int, most: int) -> Scored:
    """Return windows of the long built-in sample: at most so many of each kind of text, and none of two kinds."""
    windows = []
    kinds = []
    for index, texts in enumerate(zip(built_in_texts(tokenizer), built_in_texts(tokenizer, more=True), strict=True)):
        windows.append(spread_windows(tokenizer.encode("".join(texts)), None, length, LONG_SAMPLE, most))
        kinds.append(torch.full_like(windows[-1], index))
    joined = torch.cat(windows)
    if tokenizer.opening:
        joined[:, 0] = tokenizer.opening[0]
    return Scored(joined, LONG_SAMPLE, torch.cat(kinds))


def text_windows(
    text: Iterable[str], tokenizer: Tokenizer, count: int | None, length: int, name: str, room: int | None = None
) -> Tensor:
    """Return evenly spaced windows of a text that comes in pieces.

    Of a long text, only the passages that the windows open are tokenized. `room` is the memory that reading and
    tokenizing may take.
    """
    size = _CHARACTERS_PER_TOKEN * max(length, LENGTH)
    wanted = count or WINDOWS
    most = max(_READ_WHOLE, wanted * size)
    if room is not None:
        affordable = max(_READ_WHOLE, room // _BYTES_PER_CHARACTER)
        if affordable < most:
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
    """Cut evenly spaced windows from first token to last. By default take up to `most`, without overlap."""
    if len(tokens) < length:
        raise BitwrightError(f"There are {len(tokens)} tokens in {name}, fewer than --length {length}. Give more text.")
    starts = torch.linspace(0, len(tokens) - length, count or min(most, len(tokens) // length)).long()
    return tokens.unfold(0, length, 1)[starts.clamp_max(len(tokens) - length)]
