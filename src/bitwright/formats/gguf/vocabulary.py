"""A tokenizer and its chat template as GGUF metadata."""

import json
from typing import Any

from gguf import GGUFWriter, TokenType

from bitwright.errors import BitwrightError
from bitwright.model.tokenizer import Tokenizer

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _MARKS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
#: llama.cpp has its splitting rules built in, and knows them by these names.
_RULES = {
    ("bytes",): "gpt-2",
    ("digits", "bytes"): "smollm",
    (rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_SPACES}",): "dbrx",
    (rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}|{_MARKS}[\r\n]*|{_SPACES}",): "qwen2",
    (rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_MARKS}[\r\n/]*|{_SPACES}",): "tekken",
}
_LAST = -1e9


def splitting_rule(tokenizer: Tokenizer) -> str | None:
    """None for a SentencePiece vocabulary, which has no such rule."""
    described = _described(tokenizer)
    model, before = described["model"], described.get("pre_tokenizer") or {}
    if model["type"] == "BPE" and model.get("byte_fallback"):
        return None
    steps = tuple(filter(None, map(_step, before.get("pretokenizers", [before]))))
    if model["type"] != "BPE" or steps not in _RULES:
        raise BitwrightError(
            "This tokenizer splits text by a rule that Bitwright has no llama.cpp name for. "
            "Name a float GGUF of the model with --metadata-from."
        )
    return "llama-bpe" if _RULES[steps] == "dbrx" and model.get("ignore_merges") else _RULES[steps]


def add_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer, size: int) -> None:
    described, backend, rule = _described(tokenizer), tokenizer.backend, splitting_rule(tokenizer)
    known = tokenizer.vocabulary
    tokens = [known.get(index, f"[PAD{index}]") for index in range(size)]
    kinds = {
        token["id"]: TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        for token in described["added_tokens"]
    }
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in described["model"]["merges"]]
    if rule:
        writer.add_token_merges([" ".join(merge) for merge in merges])
    else:
        ranks = {"".join(merge): -float(rank) for rank, merge in reversed(list(enumerate(merges)))}
        writer.add_token_scores([ranks.get(token, _LAST) for token in tokens])
        writer.add_add_space_prefix(backend.tokenize("a") != ["a"])
        kinds |= {
            index: TokenType.BYTE for index, token in known.items() if len(token) == 6 and token.startswith("<0x")
        }
        kinds |= {backend.unk_token_id: TokenType.UNKNOWN}
    writer.add_tokenizer_model("gpt2" if rule else "llama")
    writer.add_tokenizer_pre(rule or "default")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [kinds.get(index, TokenType.NORMAL if index in known else TokenType.UNUSED) for index in range(size)]
    )
    writer.add_add_bos_token(bool(tokenizer.opening))
    ends = [*tokenizer.stops, None, None, None]
    ids = {"bos": backend.bos_token_id, "eos": ends[0], "eot": ends[1], "eom": ends[2]}
    for kind, index in (ids | {"unknown": backend.unk_token_id, "padding": backend.pad_token_id}).items():
        if index is not None and index < size:
            writer.add_uint32(f"tokenizer.ggml.{kind}_token_id", index)
    if template := backend.chat_template:
        if isinstance(template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        writer.add_chat_template(template)


def _described(tokenizer: Tokenizer) -> Any:
    return json.loads(tokenizer.backend.backend_tokenizer.to_str())


def _step(step: dict[str, Any]) -> str | None:
    if step.get("type") == "ByteLevel" and not step["add_prefix_space"]:
        return "bytes" if step["use_regex"] else None
    if step.get("type") == "Digits" and step["individual_digits"]:
        return "digits"
    return str(step.get("pattern", {}).get("Regex", "unknown"))
