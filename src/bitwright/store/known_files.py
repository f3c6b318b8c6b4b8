"""Recognize the files beside a model's weights that runtimes read, and its licences.

Outputs get uploaded, and a training folder holds data, logs and credentials, so only known files are copied. The names
are those in the sources of Transformers, mlx-lm, mlx-vlm, vLLM and llama.cpp's converter.
"""

import re

CARD_FILE = "README.md"
#: The folder in which Transformers keeps every chat template but the default.
TEMPLATE_FOLDER = "additional_chat_templates"

#: Sentence Transformers' list of a model's stages, its prompts, and the settings of its first stage.
MODULES = "modules.json"
LIBRARY_SETTINGS = "config_sentence_transformers.json"
TRANSFORMER_SETTINGS = "sentence_bert_config.json"

#: The settings of the tokenizer, the processor and generation. They may name further files, and may hold paths.
SETTINGS_FILES = (
    "tokenizer_config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "decision.json",
)
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "decision_template.jinja")
_VOCABULARIES = (
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "sentencepiece.model", "spm.model"),
    *("spm_char.model", "source.spm", "target.spm", "tiktoken.model", "qwen.tiktoken", "tekken.json"),
    *("tokenizer.jsonl", "bpe.codes", "dict.txt", "emoji.json", "entity_vocab.json", "normalizer.json"),
    *("vocab-src.json", "vocab-tgt.json", "target_vocab.json", "word_shape.json", "word_pronunciation.json"),
    *("byte_maps.json", "prophetnet.tokenizer", "rwkv_vocab_v20230424.txt", "engram_token_map.json"),
)
_LICENCES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "LICENSE-MODEL", "NOTICE", "NOTICE.txt", "USE_POLICY.md")

#: The names that are tried on a server that lists no files.
USUAL_FILES = (
    *SETTINGS_FILES,
    *_TEMPLATES,
    *_VOCABULARIES,
    *_LICENCES,
    MODULES,
    LIBRARY_SETTINGS,
    TRANSFORMER_SETTINGS,
)

# Mistral numbers its tokenizers, and the makers of SentencePiece and tiktoken vocabularies name them freely.
_OTHER_VOCABULARY = re.compile(
    r".+\.tiktoken|tokenizer\.model\.v\d\w*|tekken_\w+\.json|.*(tokenizer|vocab|piece|spm|bpe).*\.model"
)
_DOCUMENT_SUFFIX = re.compile(r"\.(txt|md|rst|pdf|html?|docx?)$", re.IGNORECASE)
_LICENCE_IN_CAPITALS = re.compile(r"([\w -]+[-_ ])?(LICEN[CS]ES?|NOTICES?|COPYING)([-_ .][A-Z\d][\w -]*)?(\.\d+)*")
_LICENCE_IN_ANY_CASE = re.compile(
    r"([\w .-]+_)?licen[cs]es?([_.](agreement|model|code|weights|mit|apache|[al]?gpl|bsd|cc)[\w.]*)?"
    r"|(third_?party_?)?notices?|copying|copyright|patents|eula|terms_of_(use|service)"
    r"|(acceptable_|prohibited_)?us(e|age)_policy"
)
_CREDENTIAL_WORD = re.compile(r"(\b|_)(keys?|secrets?|tokens?)(\b|_)", re.IGNORECASE)


def is_known(file: str) -> bool:
    """Return whether a file's name alone shows that it belongs beside the weights of an output."""
    if file.startswith("."):
        return False
    return file in USUAL_FILES or bool(_OTHER_VOCABULARY.fullmatch(file)) or is_licence(file)


def is_licence(file: str) -> bool:
    """Match LICENSE-CODE and Model License.pdf, but neither license_plates.txt nor notices.json."""
    stem = _DOCUMENT_SUFFIX.sub("", file)
    if _CREDENTIAL_WORD.search(stem) or re.search(r"\.(jsonl?|[ct]sv|parquet|py)$", stem, re.IGNORECASE):
        return False
    words = re.sub(r"[- ]", "_", stem.lower())
    return bool(_LICENCE_IN_CAPITALS.fullmatch(stem) or _LICENCE_IN_ANY_CASE.fullmatch(words))
