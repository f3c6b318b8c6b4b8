"""llama.cpp splits text by a built-in rule before it merges bytes, and a GGUF only names that rule.

This module finds the name by comparing a tokenizer's regular expressions with those of each rule.
"""

from typing import Any

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}{1,3}"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_MARKS}|\s+(?!\S)|\s+"
_DEEPSEEK = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""

#: Each rule's patterns, which split the text in turn, as tokenizer.json has them.
RULES = {
    "gpt-2": (_GPT2,),
    "smollm": (_DIGIT, _GPT2),
    "dbrx": (rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|{_DIGITS}|{_MARKS}[\r\n]*|{_SPACES}",),
    "qwen2": (rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|{_DIGIT}|{_MARKS}[\r\n]*|{_SPACES}",),
    "qwen35": (rf"{_CONTRACTIONS}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",),
    "tekken": (rf"{_WORDS[0]}|{_WORDS[1]}|{_DIGIT}|{_MARKS}[\r\n/]*|{_SPACES}",),
    "gpt-4o": (rf"{_WORDS[0]}{_CONTRACTIONS}?|{_WORDS[1]}{_CONTRACTIONS}?|{_DIGITS}|{_MARKS}[\r\n/]*|{_SPACES}",),
    "deepseek-v3": (_DIGITS, "[一-龥぀-ゟ゠-ヿ]+", rf"{_DEEPSEEK}| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"),
}
#: llama.cpp has these further names for the same patterns.
_OTHER_NAMES = {
    "gpt-2": "phi-2 mpt olmo jais gigachat mellum exaone4 trillion",
    "smollm": "starcoder refact command-r codeshell exaone minerva-7b",
    "dbrx": "llama-bpe llama3 llama-v3 lfm2 smaug-bpe glm4 chatglm-bpe",
    "qwen2": "deepseek-r1-qwen stablelm2 hunyuan solar-open megrez",
    "gpt-4o": "llama4 minimax-m2",
    "deepseek-v3": "hunyuan-dense",
}
RULES |= {name: RULES[rule] for rule, names in _OTHER_NAMES.items() for name in names.split()}
#: Under these, a word that is in the vocabulary is one token, whatever the merges would make of it.
IGNORE_MERGES = ("llama-bpe", "tekken")
#: llama.cpp only comes near these: it knows the case of ASCII letters alone, and takes no combining mark for a letter.
INEXACT = ("tekken", "gpt-4o")


def steps_of(described: dict[str, Any], stage: str) -> list[dict[str, Any]]:
    """Return the steps of a tokenizer.json's `normalizer` or `pre_tokenizer`, with nested sequences flattened."""
    step = described.get(stage)
    if not step:
        return []
    if step["type"] != "Sequence":
        return [step]
    steps = []
    for inner in step["normalizers" if stage == "normalizer" else "pretokenizers"]:
        steps += steps_of({stage: inner}, stage)
    return steps


def is_byte_level(described: dict[str, Any]) -> bool:
    """Tell whether a tokenizer.json maps text to bytes before it merges, as GPT-2's does."""
    return any(step["type"] == "ByteLevel" for step in steps_of(described, "pre_tokenizer"))


def rule_of(described: dict[str, Any]) -> str | None:
    """Return llama.cpp's name for the splitting rule of a byte-level tokenizer.json, or None if it has none."""
    model = described["model"]
    steps = steps_of(described, "pre_tokenizer")
    affixed = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model.get("type", "BPE") != "BPE" or affixed or not steps or steps[-1]["type"] != "ByteLevel":
        return None
    patterns = tuple(filter(None, map(_pattern, steps)))
    name = next((name for name, rule in RULES.items() if rule == patterns), None)
    return "llama-bpe" if name == "dbrx" and model.get("ignore_merges") else name


def _pattern(step: dict[str, Any]) -> str | None:
    """Return the regular expression by which a step splits, None if it does not split, or "unknown" for any other."""
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return _GPT2 if step.get("use_regex", True) else None
    if step["type"] == "Digits" and step["individual_digits"]:
        return _DIGIT
    if step["type"] == "Split":
        pattern = str(step["pattern"].get("Regex")).replace("\r", r"\r").replace("\n", r"\n")
        # Keeping only the matches is the same where the pattern leaves nothing out.
        keeps_all = step["behavior"] == "Removed" and step["invert"] and (pattern,) in RULES.values()
        if step["behavior"] == "Isolated" or keeps_all:
            return pattern
    return "unknown"
