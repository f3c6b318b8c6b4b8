"""Where llama.cpp stops and what it puts first, by a GGUF's header, and how that differs from its source."""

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
_DEFAULT_IDS = {"llama": {"bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}}
_BOS_BY_DEFAULT = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "lfm2", "tekken", "pixtral")


class Vocabulary:
    def __init__(self, fields: Mapping[str, Field]) -> None:
        self._values = {key: field.value for key, field in fields.items()}
        self.kind, self.rule = str(self.get("model")), str(self.get("pre") or "default")
        self.tokens: list[str] = self.listed("tokens", str)
        template = self._values.get("tokenizer.chat_template")
        self.template = template if isinstance(template, str) else ""

    def get(self, key: str) -> Any:
        return self._values.get(f"tokenizer.ggml.{key}")

    def listed(self, key: str, kind: type) -> list[Any]:
        values = self.get(key)
        return values if isinstance(values, list) and values and type(values[0]) is kind else []

    def id_of(self, kind: str) -> int | None:
        """Where the file has no valid id, llama.cpp takes a fixed one."""
        ids = (self.get(f"{kind}_token_id"), _DEFAULT_IDS.get(self.kind, {}).get(kind))
        return next((index for index in ids if type(index) is int and 0 <= index < len(self.tokens)), None)

    def token(self, kind: str) -> str:
        return "" if (index := self.id_of(kind)) is None else self.tokens[index]

    @property
    def adds_bos(self) -> bool:
        stated = self.get("add_bos_token")
        return self.kind == "llama" or self.rule in _BOS_BY_DEFAULT if stated is None else bool(stated)

    @property
    def stops(self) -> set[str]:
        return {*KNOWN_STOPS.intersection(self.tokens), *filter(None, map(self.token, STOP_KEYS))}

    def missed_stops(self, ids: Collection[int]) -> list[str]:
        stops = self.stops
        return [self.tokens[index] for index in ids if index < len(self.tokens) and self.tokens[index] not in stops]

    def better_rule(self, rule: str | None) -> str | None:
        """The rule of a tokenizer.json, if the file is known to name another."""
        known = self.kind == "gpt2" and (self.rule in RULES or self.rule == "default")
        return rule if rule and known and RULES.get(self.rule) != RULES[rule] else None
