"""A GGUF whose text llama.cpp will split, start or stop otherwise than the model was trained on."""

import re
from pathlib import Path
from typing import Any

import regex
from gguf.constants import TokenType

from bitwright.auditing.results import Finding, finding
from bitwright.formats.declaration import mapping
from bitwright.formats.gguf.container import GgufModel
from bitwright.formats.gguf.special import KNOWN_STOPS, Vocabulary
from bitwright.formats.gguf.splitting import RULES, rule_of
from bitwright.model.turns import Turns, turns_of
from bitwright.store.files import LocalStore
from bitwright.store.side_files import GENERATION_CONFIG, side_settings, token_ids

_KEY = "tokenizer.ggml."
_EDIT = "with gguf-new-metadata, or convert the model again."
_MERGES_READ = 20_000  # later ones may have been added to a finished vocabulary
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTES = dict(enumerate(_UNPRINTABLE, 256))
_STANDARD_BOS = ("<s>", "<bos>", "<|begin_of_text|>")
# Granite 3 has StarCoder's single digits, and its tokenizer.json does not split them off.
_GRANITE = {"<|end_of_text|>", "<fim_prefix>"}


def check_vocabulary(model: GgufModel) -> list[Finding]:
    vocabulary = Vocabulary(model)
    if not vocabulary.tokens:
        return []
    described, generation = _beside(model, vocabulary)
    template = vocabulary.template
    turns = turns_of(template, vocabulary.token("bos"), vocabulary.token("eos")) if template else Turns()
    message, remedy = f"The chat template cannot be rendered: {turns.fault}.", f"Replace it {_EDIT}"
    return [
        *_check_rule(vocabulary, described),
        *_check_stops(vocabulary, turns, generation),
        *_check_bos(vocabulary, turns, described, model.architecture),
        *finding("template-invalid", "warning", ["tokenizer.chat_template"] * bool(turns.fault), message, remedy),
    ]


def _beside(model: GgufModel, vocabulary: Vocabulary) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tokenizer.json and generation_config.json in a local GGUF's folder, if they are of its vocabulary."""
    if not isinstance(model.store, LocalStore):
        return {}, {}
    folder = Path(model.store.locate(""))
    described = side_settings(folder, "tokenizer.json")
    ids = mapping(mapping(described.get("model")).get("vocab"))
    if not ids or any(ids.get(token) != index for index, token in enumerate(vocabulary.tokens[: len(ids)])):
        return {}, {}
    return described, side_settings(folder, GENERATION_CONFIG)


def _check_rule(vocabulary: Vocabulary, described: dict[str, Any]) -> list[Finding]:
    key, rule = [f"{_KEY}pre"], vocabulary.rule
    if vocabulary.kind != "gpt2":
        return []
    better = vocabulary.better_rule(described) if described else None
    remedy = f"Set it to {better or 'the rule of tokenizer.json'} {_EDIT}"
    if rule == "default":
        message = "No pre-tokenizer is named, so llama.cpp splits text by a rule that is not the model's."
        return finding("pre-tokenizer-missing", "error", key, message, remedy)
    if better:
        message = f"The pre-tokenizer is {rule}, but the tokenizer.json beside it splits text as {better} does."
        return finding("pre-tokenizer-wrong", "error", key, message, remedy)
    if rule not in RULES or (described and rule_of(described)):
        return []
    words, patterns = _merged(vocabulary), [regex.compile(pattern) for pattern in RULES[rule]]
    cut = [word for word in words if any((found := p.search(word)) and found[0] != word for p in patterns)]
    if len(cut) > max(2, len(words) // 1000):
        message = f"The pre-tokenizer, {rule}, cuts through {len(cut)} of the vocabulary's tokens, such as {cut[0]!r}."
        return finding("pre-tokenizer-wrong", "error", key, message, remedy)
    single_digits = len(words) >= 1000 and not any(re.search("[0-9]{2}", word) for word in words)
    if single_digits and RULES[rule] == RULES["gpt-2"] and not _GRANITE.issubset(vocabulary.tokens):
        message = f"No token has two digits, so the model splits digits off first. Its pre-tokenizer, {rule}, does not."
        return finding("pre-tokenizer-wrong", "warning", key, message, f"Set it to smollm {_EDIT}")
    return []


def _merged(vocabulary: Vocabulary) -> list[str]:
    """The text that each merge makes, where that is whole characters."""
    merges = vocabulary.listed("merges", str)[:_MERGES_READ]
    spelled = (merge.replace(" ", "").translate(_BYTES).encode("latin-1", "ignore") for merge in merges)
    return [word for data in spelled if "\ufffd" not in (word := data[:100].decode(errors="replace"))]


def _check_stops(vocabulary: Vocabulary, turns: Turns, generation: dict[str, Any]) -> list[Finding]:
    if vocabulary.get("eos_token_id") != vocabulary.id_of("eos") and vocabulary.token("eos") not in KNOWN_STOPS:
        message = f"There is no valid EOS token, so llama.cpp stops at {vocabulary.token('eos')!r}."
        return finding("stop-missing", "error", [f"{_KEY}eos_token_id"], message, f"Set it {_EDIT}")
    kinds = zip(vocabulary.tokens, vocabulary.listed("token_type", int), strict=False)
    specials = [token for token, kind in kinds if kind in (TokenType.CONTROL, TokenType.USER_DEFINED) and token.strip()]
    remedy = f"Set {_KEY}eot_token_id to it {_EDIT}"
    if missed := turns.missed_stop(specials, vocabulary.stops):
        message = "The chat template ends an answer with this token, and llama.cpp does not stop there."
        return finding("stop-missing", "error", [missed], message, remedy)
    message = f"The {GENERATION_CONFIG} beside it stops at these tokens, and llama.cpp does not."
    listed = vocabulary.missed_stops(token_ids("eos_token_id", generation))
    return finding("stop-missing", "warning", listed, message, f"Give them as stop strings, or set one {_EDIT}")


def _check_bos(vocabulary: Vocabulary, turns: Turns, described: dict[str, Any], architecture: str) -> list[Finding]:
    bos, key = vocabulary.token("bos"), [f"{_KEY}add_bos_token"]
    used = vocabulary.adds_bos or bool(bos and turns.start.startswith(bos))
    if used and vocabulary.get("bos_token_id") != vocabulary.id_of("bos") and bos not in _STANDARD_BOS:
        message = f"There is no valid BOS token, so llama.cpp starts text with {bos!r}."
        return finding("bos-missing", "error", [f"{_KEY}bos_token_id"], message, f"Set it {_EDIT}")
    # Where llama.cpp adds the token, it drops the first that the template gives. So it takes two to double it.
    if bos and turns.start.startswith(2 * bos):
        message, remedy = f"The chat template starts with {bos!r} twice.", f"Correct it {_EDIT}"
        return finding("bos-doubled", "error", ["tokenizer.chat_template"], message, remedy)
    if described and not vocabulary.adds_bos and _opens(mapping(described.get("post_processor"))):
        message = "The tokenizer.json beside it starts every text with a token, and llama.cpp does not."
        return finding("bos-missing", "error", key, message, f"Set it to true {_EDIT}")
    if not described and not vocabulary.adds_bos and bos in _STANDARD_BOS and architecture.startswith(("llama", "gemma")):
        message = f"llama.cpp does not start plain text with {bos!r}, which most models of this kind need."
        return finding("bos-missing", "warning", key, message, f"Set it to true {_EDIT}")
    if vocabulary.get("add_eos_token") is True and vocabulary.template:
        message, remedy = "llama.cpp appends the EOS token to every chat prompt.", f"Set it to false {_EDIT}"
        return finding("eos-appended", "warning", [f"{_KEY}add_eos_token"], message, remedy)
    return []


def _opens(processor: dict[str, Any]) -> bool:
    """Whether a post-processor puts a token first."""
    steps = processor.get("processors", [processor])
    return any("SpecialToken" in piece for step in steps for piece in step.get("single", ())[:1])
