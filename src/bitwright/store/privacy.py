"""Keep the paths, hosts and credentials of the machine that saved a model out of the files that get uploaded."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from bitwright.store.files import is_inside
from bitwright.store.locate import HUB_ID

# Tokens, templates and labels are the model's own text, in which "/think" or "https://" is no location.
_TEXT_KEY = re.compile(r"(.*_)?(tokens?|tokens_decoder|templates?|prompts?|schema|stop_strings|id2label|label2id)")
_CREDENTIAL_KEY = re.compile(
    r"token|(.*_)?((hf|hub|auth|access|api|wandb)_token|(api|access|secret)_?key|password|secret|credentials?|proxies)"
)
_ORIGIN_KEYS = ("_name_or_path", "name_or_path")
_LOCATION_KEY = re.compile(r"(.*_)?(paths?|files?|filenames?|dirs?|directory|folder|root)")
_HOST_KEY = re.compile(r"(.*_)?(host|hostname|endpoint|url|uri|addr|address)")
_TRAINING_KEY = re.compile(
    r"(^|_)(train\w*|eval\w*|valid\w*|test|calib\w*|data|datasets?|corpus|args|output|logs?|logging|cache|resume)(_|$)"
)
_VOCABULARY_KEY = re.compile(r"vocab|merges|spm|sp_model|tokenizer_file")

_URL_START = r"\b[a-z][a-z\d+.-]{1,20}://"
# A path begins a word, with a drive, a share, the home folder, the current folder or a folder in the root.
_PATH_START = r"(?<![^\s='\"`(\[,:])(?:[a-z]:[\\/]|\\\\\w[\w.$-]*\\|(?:~\w*|\.\.?)[\\/]|/\.?\w[\w.@+ -]*/)"
_LOCATION = re.compile(rf"(?:{_URL_START}|{_PATH_START})[^\s'\"`,;()]*", re.IGNORECASE)
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_FILE_NAME = re.compile(r".+\.[A-Za-z]\w{0,15}")
_DATA_SUFFIXES = (".json", ".jsonl", ".txt", ".csv", ".tsv", ".parquet", ".arrow", ".gz", ".zst", ".log")
_CODE_OR_WEIGHTS = (".py", ".pyc", ".so", ".sh", ".bin", ".pt", ".pth", ".pkl", ".ckpt", ".safetensors", ".gguf")


def public_settings(settings: dict[str, Any], files: Collection[str] = ()) -> dict[str, Any]:
    """Return a copy of a config without the entries, at any depth, that hold a path, a host or a credential.

    An entry may go on naming a file beside the config, and any of `files`, which are those that the output has.
    """
    return _public_object(settings, files, about_training=False)


def _public_object(settings: dict[str, Any], files: Collection[str], *, about_training: bool) -> dict[str, Any]:
    """Filter one object of a config. Within a section `about_training`, more strings count as private."""
    public = {}
    for key, value in settings.items():
        name = str(key).lower()
        training = about_training or bool(_TRAINING_KEY.search(name))
        if _CREDENTIAL_KEY.fullmatch(name) and isinstance(value, str | dict):
            continue
        if _TEXT_KEY.fullmatch(name) and not about_training:
            public[key] = value
        elif not (_LOCATION.search(name) or any(_is_private(name, text, files, training) for text in _texts(value))):
            public[key] = _public_value(value, files, training)
    return public


def _public_value(value: Any, files: Collection[str], about_training: bool) -> Any:
    if isinstance(value, dict):
        return _public_object(value, files, about_training=about_training)
    if isinstance(value, list):
        return [_public_value(item, files, about_training) for item in value]
    return value


def _texts(value: Any) -> Iterator[str]:
    """Yield a string, or the strings of a list at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)


def _is_private(key: str, text: str, files: Collection[str], about_training: bool) -> bool:
    """Return whether a string under this key gives away a path, a host or a credential."""
    if not text or text in files:
        return False
    if key in _ORIGIN_KEYS or _HOST_KEY.fullmatch(key) or _LOCATION.search(text) or _HUB_TOKEN.search(text):
        return True
    has_folder = "/" in text or "\\" in text
    if about_training:
        return has_folder or bool(_LOCATION_KEY.fullmatch(key)) or text.endswith(_DATA_SUFFIXES)
    if key.endswith("name_or_path"):  # A processor loads its audio tokenizer from the Hub by such an entry.
        return has_folder and not HUB_ID.fullmatch(text)
    return has_folder and bool(_LOCATION_KEY.fullmatch(key))


def files_named_in(settings: dict[str, Any], *, in_subfolders: bool = True) -> Iterator[str]:
    """Yield what may be the names of files that a loader of this config reads from the model's folder.

    Training data, code, weights and hidden files are never among them.
    """
    for key, value in settings.items():
        name = str(key).lower()
        if name in _ORIGIN_KEYS or _TRAINING_KEY.search(name) or _TEXT_KEY.fullmatch(name):
            continue
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                yield from files_named_in(item, in_subfolders=in_subfolders)
            elif isinstance(item, str) and (_LOCATION_KEY.fullmatch(name) or _FILE_NAME.fullmatch(item)):
                file = item.removeprefix("./")
                if _VOCABULARY_KEY.search(name) and not is_inside(file):  # The path is from the machine that saved it.
                    file = _last_part(file)
                if _may_be_copied(file) and (in_subfolders or "/" not in file):
                    yield file


def _may_be_copied(file: str) -> bool:
    """Return whether a name is that of a visible file within the folder, and neither code nor weights."""
    parts = file.split("/")
    plain = all(part and not part.startswith((".", "~")) and len(part.encode(errors="replace")) < 256 for part in parts)
    return plain and is_inside(file) and not file.lower().endswith(_CODE_OR_WEIGHTS)


def public_sentencepiece(data: bytes) -> bytes:
    """Return a SentencePiece model without the paths of its training run, which play no part in splitting text.

    A model that has none, and a file that is no such model, keep their bytes.
    """
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    try:
        model = ModelProto.FromString(data)
    except DecodeError:
        return data
    paths = (*model.trainer_spec.input, model.trainer_spec.model_prefix, model.normalizer_spec.normalization_rule_tsv)
    if not any("/" in str(path) or "\\" in str(path) for path in paths):
        return data
    model.trainer_spec.ClearField("input")
    model.trainer_spec.ClearField("model_prefix")
    model.normalizer_spec.ClearField("normalization_rule_tsv")
    return bytes(model.SerializeToString())


def without_locations(message: str) -> str:
    """Shorten each path and URL in a message to its last part, so that the message can go into an output."""
    return _LOCATION.sub(lambda found: _last_part(found[0]), message)


def _last_part(location: str) -> str:
    """Return the name of the file or folder that a path or URL ends with. A bare host gives no name."""
    path = re.sub(rf"^{_URL_START}[^/]*|[?#].*", "", location, flags=re.IGNORECASE)
    return re.split(r"[\\/]", path.rstrip("\\/"))[-1]
