"""A checkpoint's tokenizer, loaded without running its code."""

import hashlib
import json
import re
from datetime import date
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import AutoTokenizer

from bitwright.errors import BitwrightError
from bitwright.model.inventory import Inventory
from bitwright.store.layout import Checkpoint
from bitwright.store.side_files import plain_side_files

# Some templates print today's date, which would make the same seed give other tokens tomorrow.
_TEMPLATE_DATE = date(2025, 1, 1)
_TODAY = re.compile(r"""\bstrftime_now\(\s*(["'][^"']*["'])\s*\)""")


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, inventory: Inventory) -> None:
        store = checkpoint.store
        remedy = "Copy the tokenizer files of the original model into its folder."
        if not checkpoint.has_tokenizer:
            raise BitwrightError(f"{store.name} has no tokenizer. {remedy}")
        try:
            with plain_side_files(checkpoint) as folder:
                self.backend: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # noqa: BLE001, RUF100 - the tokenizers library raises a bare Exception
            reason = " ".join(str(error).split())
            raise BitwrightError(f"The tokenizer of {store.name} does not load: {reason}. {remedy}") from error
        stated = (checkpoint.side_object("generation_config.json") or {}).get("eos_token_id")
        ends = (self.backend.eos_token_id, *(stated if isinstance(stated, list) else [stated]))
        #: The tokens that end an answer.
        self.stops: list[int] = list(dict.fromkeys(end for end in ends if isinstance(end, int)))
        self._embeddings = inventory.vocabulary

    @property
    def fingerprint(self) -> str:
        """A hash of what decides the tokens of a text or a conversation."""
        described = [sorted(self.backend.get_vocab().items()), self.backend.chat_template, self.opening]
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()

    @property
    def can_chat(self) -> bool:
        return bool(self.backend.chat_template)

    @property
    def opening(self) -> list[int]:
        """The tokens that this tokenizer puts before every document."""
        bos = self.backend.bos_token_id
        return [bos] if bos is not None and self.backend("a").input_ids[:1] == [bos] else []

    @property
    def vocabulary(self) -> dict[int, str]:
        return {index: token for token, index in self.backend.get_vocab().items()}

    def agrees_with(self, theirs: dict[int, str]) -> bool:
        """Whether the ids that both have mean the same. One may have gained a padding token."""
        ours = self.vocabulary
        return all(ours[i] == theirs[i] for i in ours.keys() & theirs.keys())

    def encode(self, text: str) -> Tensor:
        ids = torch.tensor(self.backend(text, add_special_tokens=False, verbose=False).input_ids, dtype=torch.long)
        if len(ids) and int(ids.max()) >= self._embeddings:
            raise BitwrightError(
                f"The tokenizer gives token {int(ids.max())}, but the model has {self._embeddings} embeddings. "
                "Use the tokenizer that belongs to these weights."
            )
        return ids

    def render_chat(self, messages: list[dict[str, Any]], *, prompt: bool = False) -> str:
        """A conversation in the model's own template, or as plain turns where it has none."""
        if not self.can_chat:
            return "".join(f"{message['role']}: {message['content']}\n" for message in messages)
        try:
            template = _TODAY.sub(lambda call: _TEMPLATE_DATE.strftime(call[1]), self.backend.get_chat_template())
            text: str = self.backend.apply_chat_template(
                messages, chat_template=template, tokenize=False, add_generation_prompt=prompt
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise BitwrightError(
                f"The model's chat template rejects a conversation: {error}. Use plain text with --calibration."
            ) from error
        return text
