"""Supply built-in passages in the style of real documents, which a small model's own text lacks.

The passages are model-written.
"""

import json
from contextlib import suppress
from importlib.resources import files

import torch
from torch import Tensor

from bitwright.calibrate.windows import cut_windows
from bitwright.text.chat import Chat, ChatError, Conversation
from bitwright.text.tokenizer import Tokenizer

#: This value of `--calibration` selects the passages.
BUILT_IN = "built-in"

#: The passages make up at most this share of the default text.
SHARE = 0.625
#: Most tokenizers make about so many tokens of them.
USUAL_TOKENS = 13_000

_KINDS = "prose", "code", "other"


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


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
