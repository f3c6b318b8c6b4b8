"""Turn texts into the examples of an embedder, a reranker or a classifier, as its own library would."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jinja2 import TemplateError

from bitwright.errors import BitwrightError
from bitwright.model.graph.settings import count
from bitwright.model.run.examples import NOT_POOLED, SECOND_TEXT
from bitwright.model.weights.inventory import Inventory
from bitwright.store.readout import Task
from bitwright.text.tokenizer import Tokenizer

#: An example has at most so many tokens of text, unless the caller or the model has another limit.
LONGEST = 256
#: A reranker's template has these places for its two texts, as llama.cpp names them.
QUERY = "{query}"
DOCUMENT = "{document}"

#: RoBERTa's table of positions begins with two rows that no token has.
_SPARE_POSITIONS = 2
#: The prompt on which Qwen's rerankers were trained. Their first releases have it only in the model card.
_QWEN_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web '
    f"search query, retrieve relevant passages that answer the query\n<Query>: {QUERY}\n<Document>: {DOCUMENT}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


class Example(NamedTuple):
    """One text with its prompt, or a pair of texts, and the ids that the model is given for that."""

    texts: tuple[str, ...]
    ids: tuple[int, ...]


def pair_template(tokenizer: Tokenizer, inventory: Inventory) -> str | None:
    """Return the prompt into which a reranker's query and document go, or None if its tokenizer joins the two."""
    readout = inventory.readout
    assert readout
    if readout.task is not Task.RANKING:
        return None
    if "query" in (tokenizer.template or "") and "document" in (tokenizer.template or ""):
        said = {"system": readout.query_prompt, "query": QUERY, "document": DOCUMENT}
        messages = [{"role": role, "content": content} for role, content in said.items() if content]
        try:
            prompt = str(tokenizer.backend.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        except (TemplateError, TypeError):
            prompt = ""
        if QUERY in prompt and DOCUMENT in prompt:
            return prompt
    if inventory.graph.model_type == "qwen3":
        return _QWEN_TEMPLATE
    if readout.answers:
        raise BitwrightError(
            "This reranker is a language model, and its files do not say how it is asked about a pair. Give it a chat "
            "template with the roles query and document, as Sentence Transformers reads."
        )
    return None


def has_token_types(tokenizer: Tokenizer, inventory: Inventory) -> bool:
    """Return whether the model tells a pair's second text from its first by their token types."""
    takes_types = inventory.readout and inventory.readout.takes_pairs and tokenizer.gives_token_types
    return bool(takes_types and (count(inventory.config, "type_vocab_size") or 0) > 1)


class Encoder:
    """Makes one model's examples. A text that is too long loses its end."""

    def __init__(self, tokenizer: Tokenizer, inventory: Inventory, longest: int = LONGEST) -> None:
        assert inventory.readout
        self.readout = inventory.readout
        self._tokenizer = tokenizer
        self._template = pair_template(tokenizer, inventory)
        self._has_types = has_token_types(tokenizer, inventory)
        prompt = max(self.readout.query_prompt, self.readout.passage_prompt, key=len)
        fixed = len(self._pair_ids(("", "")) if self.readout.takes_pairs else self._text_ids((prompt,)))
        positions = inventory.longest(fixed + longest + _SPARE_POSITIONS) - _SPARE_POSITIONS
        self._longest = min(positions, self.readout.longest or positions)
        if self._longest <= fixed:
            raise BitwrightError(
                f"The model's prompt has {fixed} tokens, and it reads only {self._longest}. Restore its config files."
            )

    def text(self, text: str, *, is_query: bool) -> Example:
        """Return the example of one text, after the prompt for its kind."""
        prompt = self.readout.query_prompt if is_query else self.readout.passage_prompt
        (text,), ids = self._fitted([text], lambda texts: self._text_ids((prompt + texts[0],)))
        if prompt and not self.readout.pools_prompt:
            unpooled = min(len(ids) - 1, len(self._text_ids((prompt,))) - len(self._tokenizer.closing))
            ids = [token | NOT_POOLED for token in ids[:unpooled]] + ids[unpooled:]
        return Example((prompt + text,), tuple(ids))

    def pair(self, query: str, passage: str) -> Example:
        """Return the example of two texts."""
        prompt = "" if self._template else self.readout.query_prompt
        (query, passage), ids = self._fitted([query, passage], lambda both: self._pair_ids((prompt + both[0], both[1])))
        return Example((prompt + query, passage), tuple(ids))

    def _fitted(self, texts: list[str], ids_of: Callable[[Sequence[str]], list[int]]) -> tuple[list[str], list[int]]:
        """Shorten the longest of the texts until they fit, and return them with their ids."""
        while len(ids := ids_of(texts)) > self._longest and any(texts):
            longer = max(range(len(texts)), key=lambda index: len(texts[index]))
            texts[longer] = texts[longer][: len(texts[longer]) * self._longest // (len(ids) + 1)].rstrip()
        return texts, ids

    def _text_ids(self, texts: Sequence[str]) -> list[int]:
        return self._tokenizer.encode_example([text.lower() if self.readout.lowercases else text for text in texts])[0]

    def _pair_ids(self, texts: Sequence[str]) -> list[int]:
        if self._template:
            filled = dict(zip((QUERY, DOCUMENT), texts, strict=True))
            prompt = re.sub("|".join(map(re.escape, filled)), lambda place: filled[place[0]], self._template)
            return self._tokenizer.encode(prompt).tolist()
        ids, types = self._tokenizer.encode_example(texts)
        return [
            token | SECOND_TEXT if kind and self._has_types else token for token, kind in zip(ids, types, strict=True)
        ]
