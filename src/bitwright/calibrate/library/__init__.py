"""Built-in passages in the style of real documents, which a small model's own text lacks. They are model-written."""

import json
from contextlib import suppress
from importlib.resources import files

import torch
from torch import Tensor

from bitwright.calibrate.windows import cut_windows
from bitwright.text.chat import Chat, ChatError, Conversation
from bitwright.text.tokenizer import Tokenizer

#: What `--calibration` calls them.
BUILT_IN = "built-in"

#: The most of the default text that they make up.
SHARE = 0.625

_KINDS = "prose", "code", "other"


def library_windows(tokenizer: Tokenizer, shape: tuple[int, int]) -> Tensor:
    """Their part of the windows of this shape."""
    stream = library_tokens(tokenizer)
    if not (count := min(int(SHARE * shape[0]), len(stream) // shape[1])):
        return stream.new_empty(0, shape[1])
    return cut_windows(stream, count, shape[1], tokenizer.opening).calibration


def library_tokens(tokenizer: Tokenizer) -> Tensor:
    """Return the tokens of all the passages, one after another. The chats are in the model's template."""
    texts = [passage for kind in _KINDS for passage in _read(f"{kind}.txt").split("\n%%\n")]
    for line in _read("chats.jsonl").splitlines() if tokenizer.can_chat else ():
        with suppress(ChatError):  # a template that refuses it must not stop the job
            texts.append(Chat(tokenizer.backend).render(Conversation(**json.loads(line))))
    return torch.cat([tokenizer.encode(f"{text}\n\n") for text in texts])


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
