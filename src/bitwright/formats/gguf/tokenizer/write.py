"""A tokenizer and its chat template as GGUF metadata."""

from collections.abc import Mapping
from typing import Any

from gguf import GGUFValueType, GGUFWriter, TokenType

from bitwright.errors import BitwrightError
from bitwright.formats.gguf.container import Field
from bitwright.formats.gguf.tokenizer.pretokenizers import is_byte_level, rule_of
from bitwright.formats.gguf.tokenizer.special import KNOWN_STOPS, STOP_KEYS, Vocabulary
from bitwright.text.tokenizer import Tokenizer

VOCABULARY = "tokenizer."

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
        "This tokenizer splits text by a rule that Bitwright has no llama.cpp name for, and nor does llama.cpp's "
        "converter give one. Name a newer llama.cpp with --llama-cpp, or the model's float GGUF with --metadata-from."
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
    add_chat_templates(writer, tokenizer)


def add_chat_templates(writer: GGUFWriter, tokenizer: Tokenizer) -> None:
    if template := tokenizer.backend.chat_template:
        if isinstance(template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        writer.add_chat_template(template)


def completed(fields: Mapping[str, Field], tokenizer: Tokenizer, size: int) -> dict[str, Field]:
    """The converter's vocabulary, with what it misses of the source's. Empty unless it is this tokenizer's."""
    theirs, own = Vocabulary(fields), {key: field for key, field in fields.items() if key.startswith(VOCABULARY)}
    kinds = theirs.listed("token_type", int)
    normal = {index: token for index, token in enumerate(theirs.tokens[: len(kinds)]) if kinds[index] == 1}
    if not 0 < len(theirs.tokens) <= size or not tokenizer.agrees_with(normal):
        return {}

    def put(key: str, kind: GGUFValueType, value: Any) -> None:
        own[f"{VOCABULARY}{key}"] = Field(int(kind), value)

    lacking = range(len(theirs.tokens), size)
    padding = {"tokens": [f"[PAD{index}]" for index in lacking], "scores": [_LAST] * len(lacking)}
    for key, more in (padding | {"token_type": [int(TokenType.UNUSED)] * len(lacking)}).items():
        if field := own.get(name := f"{VOCABULARY}ggml.{key}"):
            own[name] = field._replace(value=field.value + more)
    missed = [index for index in stop_ids(tokenizer) if theirs.missed_stops([index])]
    free = [key for key in STOP_KEYS if theirs.get(f"{key}_token_id") is None]
    for key, index in zip(free, missed, strict=False):
        put(f"ggml.{key}_token_id", GGUFValueType.UINT32, index)
    if tokenizer.opening or theirs.get("add_bos_token") is None:
        put("ggml.add_bos_token", GGUFValueType.BOOL, bool(tokenizer.opening))
    for index in tokenizer.opening[:1]:
        put("ggml.bos_token_id", GGUFValueType.UINT32, index)
    if tokenizer.backend.is_fast and (rule := theirs.better_rule(rule_of(tokenizer.describe()))):
        put("ggml.pre", GGUFValueType.STRING, rule)
    if tokenizer.template and not theirs.template:
        put("chat_template", GGUFValueType.STRING, tokenizer.template)
    return own
