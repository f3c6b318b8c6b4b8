"""Read a GGUF's vocabulary as llama.cpp does: its tokens, where it stops, and what it puts before a text."""

from collections.abc import Collection, Mapping
from typing import Any

from bitwright.formats.gguf.container import Field
from bitwright.formats.gguf.tokenizer.pretokenizers import RULES

#: A GGUF has a key for each of these, and for no more stop tokens.
STOP_KEYS = ("eos", "eot", "eom")
#: llama.cpp also stops at tokens with these names.
KNOWN_STOPS = frozenset(
    (
        *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
        *("<end_of_turn>", "<end_of_utterance>", "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<turn|>"),
        *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<|tool_response>", "<｜end▁of▁sentence｜>"),
    )
)
#: For each kind of vocabulary, llama.cpp takes these ids where the file has no valid one.
_DEFAULT_IDS = {"llama": {"bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}}
#: Under these splitting rules, llama.cpp adds a BOS token unless the file says otherwise.
_BOS_BY_DEFAULT = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "lfm2", "tekken", "pixtral")


class Vocabulary:
    """This reads the `tokenizer.*` keys of a GGUF's metadata with llama.cpp's defaults, and without trusting them."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self._values = {key: field.value for key, field in fields.items()}
        #: The kind of vocabulary, such as "gpt2" for byte-level BPE or "llama" for SentencePiece.
        self.kind = str(self.get("model"))
        #: The name of the rule by which text is split before merging.
        self.rule = str(self.get("pre") or "default")
        self.tokens: list[str] = self.listed("tokens", str)
        template = self._values.get("tokenizer.chat_template")
        self.template = template if isinstance(template, str) else ""

    def get(self, key: str) -> Any:
        """Return the value of a key under `tokenizer.ggml`, or None."""
        return self._values.get(f"tokenizer.ggml.{key}")

    def listed(self, key: str, kind: type) -> list[Any]:
        """Return a key's value if it is a list of this type, and otherwise an empty list."""
        values = self.get(key)
        return values if isinstance(values, list) and values and type(values[0]) is kind else []

    def id_of(self, kind: str) -> int | None:
        """Return the id of a special token such as "bos": the file's if it is valid, and else llama.cpp's default."""
        stated = self.get(f"{kind}_token_id")
        default = _DEFAULT_IDS.get(self.kind, {}).get(kind)
        for index in (stated, default):
            if type(index) is int and 0 <= index < len(self.tokens):
                return index
        return None

    def token(self, kind: str) -> str:
        """Return the text of a special token such as "bos", or an empty string if there is none."""
        index = self.id_of(kind)
        return "" if index is None else self.tokens[index]

    @property
    def adds_bos(self) -> bool:
        """This tells whether llama.cpp puts the BOS token before a text."""
        stated = self.get("add_bos_token")
        if stated is not None:
            return bool(stated)
        return self.kind == "llama" or self.rule in _BOS_BY_DEFAULT

    @property
    def stops(self) -> set[str]:
        """llama.cpp stops generating at these tokens, which it knows by name or by the file's keys."""
        return {*KNOWN_STOPS.intersection(self.tokens), *filter(None, map(self.token, STOP_KEYS))}

    def missed_stops(self, ids: Collection[int]) -> list[str]:
        """Return the texts of those tokens among `ids` at which llama.cpp would not stop."""
        stops = self.stops
        return [self.tokens[index] for index in ids if index < len(self.tokens) and self.tokens[index] not in stops]

    def better_rule(self, rule: str | None) -> str | None:
        """Return a tokenizer.json's `rule` if the file's rule is known to split otherwise, and else None."""
        comparable = self.kind == "gpt2" and (self.rule in RULES or self.rule == "default")
        return rule if rule and comparable and RULES.get(self.rule) != RULES[rule] else None
