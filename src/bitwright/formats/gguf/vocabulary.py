"""A tokenizer and its chat template as GGUF metadata."""

from typing import Any

from gguf import GGUFWriter, TokenType

from bitwright.errors import BitwrightError
from bitwright.formats.gguf.special import KNOWN_STOPS, STOP_KEYS
from bitwright.formats.gguf.splitting import is_byte_level, rule_of
from bitwright.model.tokenizer import Tokenizer

_LAST = -1e9


def splitting_rule(tokenizer: Tokenizer) -> str | None:
    """None for a SentencePiece vocabulary, which has no such rule."""
    described = tokenizer.describe()
    model = described["model"]
    if model["type"] == "BPE" and model.get("byte_fallback") and not is_byte_level(described):
        return None
    if rule := rule_of(described):
        return rule
    raise BitwrightError(
        "This tokenizer splits text by a rule that Bitwright has no llama.cpp name for. "
        "Name a float GGUF of the model with --metadata-from."
    )


def merges_of(described: dict[str, Any]) -> list[tuple[str, str]]:
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in described["model"]["merges"])
    return [(first, second) for first, second in pairs]


def stop_ids(tokenizer: Tokenizer) -> list[int]:
    """In the order of their claim to a key. The first is also what llama.cpp appends, and templates call eos_token."""
    ends, name = (
        list(dict.fromkeys([*tokenizer.closing[:1], *tokenizer.stops])),
        tokenizer.backend.convert_ids_to_tokens,
    )
    if len(ends) > len(STOP_KEYS):
        ends[1:] = sorted(ends[1:], key=lambda index: name(index) in KNOWN_STOPS)
    return ends


def add_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer, size: int) -> None:
    described, backend, rule = tokenizer.describe(), tokenizer.backend, splitting_rule(tokenizer)
    known, merges = tokenizer.vocabulary, merges_of(described)
    unknown = described["model"]["vocab"].get(described["model"]["unk_token"], backend.unk_token_id)
    tokens = [known.get(index, f"[PAD{index}]") for index in range(size)]
    kinds = {
        token["id"]: TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        for token in described["added_tokens"]
    }
    if rule:
        # llama.cpp does not load a file without merges. One whose parts are no tokens never applies.
        writer.add_token_merges([" ".join(merge) for merge in merges] or ["[PAD] [PAD]"])
    else:
        ranks = {"".join(merge): -float(rank) for rank, merge in reversed(list(enumerate(merges)))}
        writer.add_token_scores([ranks.get(token, _LAST) for token in tokens])
        writer.add_add_space_prefix(backend.tokenize("a")[0].startswith("▁"))
        kinds |= {
            index: TokenType.BYTE for index, token in known.items() if len(token) == 6 and token.startswith("<0x")
        }
        kinds |= {unknown: TokenType.UNKNOWN}
    writer.add_tokenizer_model("gpt2" if rule else "llama")
    writer.add_tokenizer_pre(rule or "default")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [kinds.get(index, TokenType.NORMAL if index in known else TokenType.UNUSED) for index in range(size)]
    )
    writer.add_add_bos_token(bool(tokenizer.opening))
    writer.add_add_eos_token(bool(tokenizer.closing))
    ids = {"bos": [*tokenizer.opening, backend.bos_token_id][0]} | dict(
        zip(STOP_KEYS, stop_ids(tokenizer), strict=False)
    )
    for kind, index in (ids | {"unknown": unknown, "padding": backend.pad_token_id}).items():
        if index is not None and index < size:
            writer.add_uint32(f"tokenizer.ggml.{kind}_token_id", index)
    if template := backend.chat_template:
        if isinstance(template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        writer.add_chat_template(template)
