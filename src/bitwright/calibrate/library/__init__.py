"""Supply built-in passages in the style of real documents, which a small model's own text lacks.

Other passages of mixed kinds serve for validation. All are model-written.
"""

import json
from contextlib import suppress
from importlib.resources import files

import torch
from torch import Tensor

from bitwright.calibrate.corpus import Corpus
from bitwright.calibrate.windows import cut_windows
from bitwright.text.chat import Chat, ChatError, Conversation
from bitwright.text.tokenizer import Tokenizer

#: This value of `--calibration` selects the passages.
BUILT_IN = "built-in"

#: The passages make up at most this share of the default text.
SHARE = 0.625
#: Most tokenizers make about so many tokens of them.
USUAL_TOKENS = 14_000

#: Validation has a window from each of its passages, of at most this length.
VALIDATION_WINDOWS = 8
VALIDATION_LENGTH = 256

_KINDS = "prose", "code", "languages", "other"


def library_windows(tokenizer: Tokenizer, shape: tuple[int, int]) -> Tensor:
    """Return the passages' share [windows, length] of a calibration set whose full shape is `shape`."""
    windows, length = shape
    stream = library_tokens(tokenizer)
    count = min(int(SHARE * windows), len(stream) // length)
    if not count:
        return stream.new_empty(0, length)
    return cut_windows(stream, count, length, tokenizer.opening).calibration


def library_tokens(tokenizer: Tokenizer) -> Tensor:
    """Return the tokens of all the passages, one after another. The chats are in the model's template."""
    texts = [passage for kind in _KINDS for passage in _read(f"{kind}.txt").split("\n%%\n")]
    chats = _read("chats.jsonl").splitlines() if tokenizer.can_chat else []
    for line in chats:
        with suppress(ChatError):  # A template that refuses a chat must not stop the job.
            texts.append(Chat(tokenizer.backend).render(Conversation(**json.loads(line))))
    return torch.cat([tokenizer.encode(f"{text}\n\n") for text in texts])


def library_corpus() -> Corpus:
    """Return the passages of all kinds but chats, with queries about them and about other things."""
    texts = (_read(f"{name}.txt").replace("\n%%\n", "\n\n") for name in (*_KINDS, "validation"))
    return Corpus.of(_read("queries.txt"), texts)


def validation_windows(tokenizer: Tokenizer, length: int) -> Tensor:
    """Return a window of at most `length` tokens from each validation passage: prose, code, other languages and chats.

    A chat gives its start. Any other passage gives its end, so that the windows open with tokens of all sorts, as the
    chunks of a long text do.
    """
    texts = [tokenizer.encode(passage) for passage in _read("validation.txt").split("\n%%\n")]
    chats = [tokenizer.encode(_rendered(tokenizer, line)) for line in _read("validation.jsonl").splitlines()]
    length = min(length, *map(len, texts), *map(len, chats))
    windows = torch.stack([tokens[-length:] for tokens in texts] + [tokens[:length] for tokens in chats])
    if tokenizer.opening:
        windows[:, 0] = tokenizer.opening[0]
    return windows


def _rendered(tokenizer: Tokenizer, line: str) -> str:
    """Return a chat in the model's template or, if that refuses it, as plain paragraphs."""
    chat = json.loads(line)
    if tokenizer.can_chat:
        with suppress(ChatError):
            return Chat(tokenizer.backend).render(Conversation(**chat))
    return "\n\n".join(message["content"] for message in chat["messages"])


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
