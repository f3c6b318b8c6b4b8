"""Write a tokenizer and its chat template as GGUF metadata, or complete a vocabulary that another tool wrote."""

from collections.abc import Mapping
from typing import Any

from gguf import GGUFValueType, GGUFWriter, TokenType

from bitwright.errors import BitwrightError
from bitwright.formats.gguf.container import Field
from bitwright.formats.gguf.tokenizer.pretokenizers import is_byte_level, rule_of
from bitwright.formats.gguf.tokenizer.special import KNOWN_STOPS, STOP_KEYS, Vocabulary
from bitwright.text.tokenizer import Tokenizer

#: Every key of a vocabulary starts with this.
VOCABULARY = "tokenizer."

#: llama.cpp makes the merge with the highest score first. This score is for tokens that no merge makes.
_LOWEST_SCORE = -1e9


def splitting_rule(tokenizer: Tokenizer) -> str | None:
    """Return llama.cpp's name for a tokenizer's splitting rule, or None for SentencePiece. Refuse an unknown rule."""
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
    """Return a tokenizer.json's merges as pairs, in order of priority. Older files have each as one string."""
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in described["model"]["merges"])
    return [(first, second) for first, second in pairs]


def stop_ids(tokenizer: Tokenizer) -> list[int]:
    """Return the ids of the stop tokens, in the order in which they get a GGUF's three keys.

    The first is also the token that llama.cpp appends, and that chat templates call eos_token. If there are too many,
    those that llama.cpp knows by name come last.
    """
    ids = list(dict.fromkeys([*tokenizer.closing[:1], *tokenizer.stops]))
    if len(ids) > len(STOP_KEYS):
        ids[1:] = sorted(ids[1:], key=lambda index: tokenizer.backend.convert_ids_to_tokens(index) in KNOWN_STOPS)
    return ids


def add_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer, size: int) -> None:
    """Write a tokenizer's tokens, merges, special ids and chat templates, padded to an embedding of `size` rows."""
    described = tokenizer.describe()
    backend = tokenizer.backend
    rule = splitting_rule(tokenizer)
    known = tokenizer.vocabulary
    merges = merges_of(described)
    unknown_id = described["model"]["vocab"].get(described["model"]["unk_token"], backend.unk_token_id)

    tokens = [known.get(index, f"[PAD{index}]") for index in range(size)]
    kinds = dict.fromkeys(known, TokenType.NORMAL)
    for added in described["added_tokens"]:
        kinds[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    if rule:
        # llama.cpp does not load a file without merges. One whose parts are no tokens never applies.
        writer.add_token_merges([" ".join(merge) for merge in merges] or ["[PAD] [PAD]"])
    else:
        writer.add_token_scores(_scores(tokens, merges))
        writer.add_add_space_prefix(backend.tokenize("a")[0].startswith("▁"))
        for index, token in known.items():
            if len(token) == 6 and token.startswith("<0x"):
                kinds[index] = TokenType.BYTE
        kinds[unknown_id] = TokenType.UNKNOWN
    writer.add_tokenizer_model("gpt2" if rule else "llama")
    writer.add_tokenizer_pre(rule or "default")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.get(index, TokenType.UNUSED) for index in range(size)])
    writer.add_add_bos_token(bool(tokenizer.opening))
    writer.add_add_eos_token(bool(tokenizer.closing))

    special_ids = {"bos": tokenizer.opening[0] if tokenizer.opening else backend.bos_token_id}
    special_ids.update(zip(STOP_KEYS, stop_ids(tokenizer), strict=False))
    special_ids["unknown"] = unknown_id
    special_ids["padding"] = backend.pad_token_id
    for kind, index in special_ids.items():
        if index is not None and index < size:
            writer.add_uint32(f"tokenizer.ggml.{kind}_token_id", index)
    add_chat_templates(writer, tokenizer)


def _scores(tokens: list[str], merges: list[tuple[str, str]]) -> list[float]:
    """Return SentencePiece scores that follow BPE's merges: minus the rank of the first merge that makes each token."""
    scores: dict[str, float] = {}
    for rank, (first, second) in enumerate(merges):
        scores.setdefault(first + second, -float(rank))
    return [scores.get(token, _LOWEST_SCORE) for token in tokens]


def add_chat_templates(writer: GGUFWriter, tokenizer: Tokenizer) -> None:
    """Write a tokenizer's chat template, or each of its named ones."""
    if template := tokenizer.backend.chat_template:
        if isinstance(template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        writer.add_chat_template(template)


def completed(fields: Mapping[str, Field], tokenizer: Tokenizer, size: int) -> dict[str, Field]:
    """Return the vocabulary in another tool's metadata, padded to `size` and with what it misses of the source's.

    The result is empty if those are not this tokenizer's tokens.
    """
    given = Vocabulary(fields)
    typed_tokens = enumerate(zip(given.tokens, given.listed("token_type", int), strict=False))
    normal = {index: token for index, (token, kind) in typed_tokens if kind == TokenType.NORMAL}
    if not 0 < len(given.tokens) <= size or not tokenizer.agrees_with(normal):
        return {}
    result = {key: field for key, field in fields.items() if key.startswith(VOCABULARY)}

    def put(key: str, kind: GGUFValueType, value: Any) -> None:
        result[f"{VOCABULARY}{key}"] = Field(int(kind), value)

    def extend(key: str, values: list[Any]) -> None:
        if field := result.get(f"{VOCABULARY}{key}"):
            result[f"{VOCABULARY}{key}"] = field._replace(value=field.value + values)

    lacking = range(len(given.tokens), size)
    extend("ggml.tokens", [f"[PAD{index}]" for index in lacking])
    extend("ggml.scores", [_LOWEST_SCORE] * len(lacking))
    extend("ggml.token_type", [int(TokenType.UNUSED)] * len(lacking))

    missed_stops = [index for index in stop_ids(tokenizer) if given.missed_stops([index])]
    free_keys = [key for key in STOP_KEYS if given.get(f"{key}_token_id") is None]
    for key, index in zip(free_keys, missed_stops, strict=False):
        put(f"ggml.{key}_token_id", GGUFValueType.UINT32, index)
    if tokenizer.opening or given.get("add_bos_token") is None:
        put("ggml.add_bos_token", GGUFValueType.BOOL, bool(tokenizer.opening))
    if tokenizer.opening:
        put("ggml.bos_token_id", GGUFValueType.UINT32, tokenizer.opening[0])
    if tokenizer.backend.is_fast and (rule := given.better_rule(rule_of(tokenizer.describe()))):
        put("ggml.pre", GGUFValueType.STRING, rule)
    if tokenizer.template and not given.template:
        put("chat_template", GGUFValueType.STRING, tokenizer.template)
    return result
