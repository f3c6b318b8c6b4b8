"""What an output is called and where it comes from, as its files and its card say."""

import os
import re
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

import yaml

from bitwright.errors import BitwrightError
from bitwright.store.files import Store
from bitwright.store.known_files import CARD_FILE as CARD_FILE
from bitwright.store.layout import Checkpoint
from bitwright.store.locate import HUB_ID
from bitwright.textfiles import decode_text

if TYPE_CHECKING:  # The command line checks labels before it imports torch.
    from bitwright.formats.read.model import Artifact

#: The Hub's name for an output's relation to the model that it is a quantization of.
QUANTIZED = "quantized"

_NAME = re.compile(r"\w[\w.+-]{0,99}", re.ASCII)
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.{0,100000}?)\n---", re.DOTALL)
_TRAINING_FOLDER = re.compile(r"^(models?|outputs?|out|runs?|checkpoints?|saves?|data|tmp)/|/checkpoint-\d+$")
#: The keys that an output takes from its source's card, each with the pattern that its value must match.
_INHERITED = {
    "license": r"[\w.+-]{1,100}",
    "license_name": r"[\w.+ -]{1,100}",
    "license_link": r"https?://\w[\w.,:/%#?=&@+~-]{0,500}|(\./)?\w[\w./+-]{0,200}",  # a web page, or a file
}


class Lineage(NamedTuple):
    """The nearest models on the Hub that an output descends from, and the Hub's name for that relation."""

    models: tuple[str, ...] = ()
    relation: str = QUANTIZED


@dataclass(frozen=True)
class Labels:
    """The names and the licence that go into an output's files and its card."""

    #: The model's name, which is safe in a file's name and in a command.
    name: str | None = None
    #: The source's Hub id, if the user gave it.
    base_model: str | None = None
    lineage: Lineage = field(default_factory=Lineage)
    #: The chat template, filled with placeholders.
    prompt: str | None = None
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

    def completed(self, source: "Artifact", prompt: str | None) -> "Labels":
        """Return the labels with the source's licence and lineage, and with its name where the user gave none."""
        lineage = Lineage((self.base_model,)) if self.base_model else _lineage(source)
        name = self.name or plain_name(self.base_model or source.short_name)
        return replace(self, name=name, lineage=lineage, prompt=prompt, terms=inherited_terms(source.checkpoint))


def _lineage(source: "Artifact") -> Lineage:
    """Return the source itself if it is on the Hub. A fine-tune that is not there descends from its base.

    A repository of GGUF files stands for the model that its card says it is a quantization of.
    """
    checkpoint = source.checkpoint
    on_hub = _hub_ids((checkpoint.adapter or source.store).public_name)
    if on_hub and not source.gguf:
        return Lineage(on_hub)
    if checkpoint.adapter and (base := _hub_ids(checkpoint.store.public_name)):
        return Lineage(base, "finetune")
    front = front_matter_of(checkpoint.store)
    stated = front.get("base_model")
    bases = _hub_ids(*(str(name) for name in (stated if isinstance(stated, list) else [stated]) if _is_hub_id(name)))
    is_copy = front.get("base_model_relation", QUANTIZED if on_hub else None) == QUANTIZED
    if len(bases) == 1 and is_copy and not checkpoint.adapter:
        return Lineage(bases)
    return Lineage(on_hub) if on_hub else Lineage(bases, "merge" if len(bases) > 1 else "finetune")


def _is_hub_id(name: Any) -> bool:
    """Trainers also write the path of a local base, which may have the form of an id."""
    is_in_form = isinstance(name, str) and HUB_ID.fullmatch(name)
    return bool(is_in_form) and not os.path.exists(name) and not _TRAINING_FOLDER.search(name)  # noqa: PTH110


def _hub_ids(*names: str) -> tuple[str, ...]:
    return tuple(found[1] for name in names if (found := HUB_ID.match(name)))


def plain_name(origin: str) -> str:
    """Return the last part of a model's name or place, made safe for a file's name and for a command."""
    last_part = origin.rpartition("/")[2]
    words = re.findall(r"\w[\w.+]*", last_part.replace("mmproj", ""), re.ASCII)
    return "-".join(words)[:100].removesuffix(".gguf") or "model"


def inherited_terms(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the licence that the adapter's card states or, failing that, the model's."""
    return (checkpoint.adapter and _terms_in_card(checkpoint.adapter)) or _terms_in_card(checkpoint.store)


def front_matter_of(store: Store) -> dict[str, Any]:
    """Return the YAML header of a store's card. An unreadable card has none."""
    try:
        found = _FRONT_MATTER.match(decode_text(store.read(CARD_FILE) or b"", CARD_FILE))
        front = yaml.load(found[1], yaml.BaseLoader) if found else None
    except (BitwrightError, yaml.YAMLError, RecursionError):
        return {}
    return front if isinstance(front, dict) else {}


def _terms_in_card(store: Store) -> dict[str, Any]:
    """Return the licence keys of a card that are safe to repeat."""
    front = front_matter_of(store)
    terms = {}
    for key, pattern in _INHERITED.items():
        value = front.get(key)
        parts = value if isinstance(value, list) else [value]
        is_plain = all(isinstance(part, str) and re.fullmatch(pattern, part) for part in parts)
        if is_plain and not any(_is_private_link(str(part), store) for part in parts):
            terms[key] = value
    return terms


def _is_private_link(text: str, store: Store) -> bool:
    """Return whether a link has a password, or leads to the server that a model given by URL came from."""
    link = urlsplit(text)
    return bool(link.netloc) and ("@" in link.netloc or link.hostname == urlsplit(store.name).hostname)
