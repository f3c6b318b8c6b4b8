"""What an output is called and where it comes from, as its files and its card say."""

import re
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

import yaml

from bitwright.errors import BitwrightError
from bitwright.store.files import Store
from bitwright.store.known_files import CARD_FILE as CARD_FILE
from bitwright.store.layout import Checkpoint
from bitwright.store.locate import HUB_ID
from bitwright.textfiles import decode_text

_NAME = re.compile(r"\w[\w.+-]{0,99}", re.ASCII)
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.{0,100000}?)\n---", re.DOTALL)
#: The keys that an output takes from its source's card, each with the pattern that its value must match.
_INHERITED = {
    "license": r"[\w.+-]{1,100}",
    "license_name": r"[\w.+ -]{1,100}",
    "license_link": r"https?://\w[\w.,:/%#?=&@+~-]{0,500}|(\./)?\w[\w./+-]{0,200}",  # a web page, or a file
}


@dataclass(frozen=True)
class Labels:
    """The names and the licence that go into an output's files and its card."""

    #: The model's name, which is safe in a file's name and in a command.
    name: str | None = None
    base_model: str | None = None
    #: The most bytes of one GGUF file.
    split: int | None = None
    #: The licence, by the keys of a card.
    terms: dict[str, Any] = field(default_factory=dict)
    #: A GGUF's name without its suffix, and the preset whose size it has.
    stem: str = "model"
    preset: str | None = None

    def __post_init__(self) -> None:
        if self.name is not None and (
            not _NAME.fullmatch(self.name) or re.search(r"mmproj|\.gguf$|^imatrix$", self.name)
        ):
            raise BitwrightError(
                f"--name {self.name!r} cannot start a model's file name. Use up to 100 letters, digits and ._+- as "
                "in SmolLM2-135M, without mmproj or .gguf, and not just imatrix."
            )
        if self.base_model is not None and not re.fullmatch(r"[\w.-]+/[\w.-]+", self.base_model, re.ASCII):
            raise BitwrightError(f"--base-model {self.base_model!r} is not a Hub id. Write it as owner/name.")

    def completed(self, checkpoint: Checkpoint) -> "Labels":
        """Return the labels with the source's licence, and with its name and Hub id where the user gave none."""
        origin = (checkpoint.adapter or checkpoint.store).public_name
        hub_id = HUB_ID.match(origin)
        base_model = self.base_model or (hub_id[0] if hub_id else None)
        name = self.name or plain_name(base_model or origin)
        return replace(self, name=name, base_model=base_model, terms=inherited_terms(checkpoint))


def plain_name(origin: str) -> str:
    """Return the last part of a model's name or place, made safe for a file's name and for a command."""
    last_part = origin.rpartition("/")[2]
    words = re.findall(r"\w[\w.+]*", last_part.replace("mmproj", ""), re.ASCII)
    return "-".join(words)[:100].removesuffix(".gguf") or "model"


def inherited_terms(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the licence that the adapter's card states or, failing that, the model's."""
    return (checkpoint.adapter and _terms_in_card(checkpoint.adapter)) or _terms_in_card(checkpoint.store)


def _terms_in_card(store: Store) -> dict[str, Any]:
    """Return the licence keys of a card's front matter that are safe to repeat. An unreadable card gives none."""
    try:
        found = _FRONT_MATTER.match(decode_text(store.read(CARD_FILE) or b"", CARD_FILE))
        front = yaml.load(found[1], yaml.BaseLoader) if found else None
    except (BitwrightError, yaml.YAMLError, RecursionError):
        return {}
    terms = {}
    for key, pattern in _INHERITED.items():
        value = front.get(key) if isinstance(front, dict) else None
        parts = value if isinstance(value, list) else [value]
        is_plain = all(isinstance(part, str) and re.fullmatch(pattern, part) for part in parts)
        if is_plain and not any(_is_private_link(str(part), store) for part in parts):
            terms[key] = value
    return terms


def _is_private_link(text: str, store: Store) -> bool:
    """Return whether a link has a password, or leads to the server that a model given by URL came from."""
    link = urlsplit(text)
    return bool(link.netloc) and ("@" in link.netloc or link.hostname == urlsplit(store.name).hostname)
