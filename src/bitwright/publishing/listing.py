"""Say what a repository will hold: an output's files, under the names and with the card that the Hub needs."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from bitwright.allocate.plan import PLAN_FILE
from bitwright.errors import BitwrightError
from bitwright.formats.gguf.container import read_gguf
from bitwright.formats.gguf.drafter import stem_of
from bitwright.formats.gguf.labels import preset_of
from bitwright.formats.gguf.ollama.hub import hub_files
from bitwright.formats.gguf.ollama.modelfile import MODELFILE, WITH_TOWERS
from bitwright.formats.labels import CARD_FILE, Labels, plain_name
from bitwright.pipeline.manifest import MANIFEST_FILE
from bitwright.pipeline.quantized import Quantized
from bitwright.publishing.outputs import Output
from bitwright.report.card import completed_card
from bitwright.report.html.output import REPORT_FILE
from bitwright.sizes import format_size
from bitwright.store.files import LocalStore
from bitwright.textfiles import decode_text

#: By its path in the repository: a local file, or the bytes of one that is made for the Hub.
Listing = dict[str, Path | bytes]

#: The Hub's limit for one file.
LARGEST_FILE = 500 * 10**9
#: The files that may name a GGUF file.
_DOCUMENTS = (CARD_FILE, MODELFILE, MODELFILE + WITH_TOWERS, PLAN_FILE, MANIFEST_FILE, REPORT_FILE)


def size_of(content: Path | bytes) -> int:
    """Return the bytes of one file of a listing."""
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def listing_of(output: Output, repository: str) -> Listing:
    """Return a repository's files. Those in the output's folder stay as they are."""
    renamed = _findable_names(output.main)
    listing: Listing = {renamed.get(name, name): output.folder / name for name in output.names}
    texts = {name: _with_names(_text(output.folder / name), renamed) for name in _DOCUMENTS if name in listing}
    if CARD_FILE in texts:
        texts[CARD_FILE] = completed_card(texts[CARD_FILE], _as_renamed(output.main, renamed), repository)
    if MODELFILE in texts:
        texts |= hub_files(texts[MODELFILE], str(output.folder / MODELFILE))
    listing |= {name: text.encode() for name, text in texts.items()}
    for name, content in listing.items():
        if size_of(content) > LARGEST_FILE:
            raise BitwrightError(
                f"{name} has over {format_size(LARGEST_FILE)}, which is the Hub's limit for a file. Write it again "
                "with --split 48GB."
            )
    return listing


def _findable_names(size: Quantized) -> dict[str, str]:
    """Return new names for the files of `model.gguf`, since llama.cpp and Ollama find a size by the preset in one."""
    usual = Labels().stem
    first = size.model_files[0]
    if stem_of(first) != usual:
        return {}
    header = read_gguf(LocalStore(size.output), first)
    stem = "-".join(filter(None, (plain_name(str(header.get("general.name") or usual)), preset_of(header))))
    return {name: name.replace(usual, stem, 1) for name in size.files if name != size.projector}


def _as_renamed(size: Quantized, renamed: Mapping[str, str]) -> Quantized:
    return replace(size, files={renamed.get(name, name): nbytes for name, nbytes in size.files.items()})


def _with_names(text: str, renamed: Mapping[str, str]) -> str:
    return re.sub(r"[\w.+-]+\.gguf", lambda found: renamed.get(found[0], found[0]), text)


def _text(file: Path) -> str:
    return decode_text(file.read_bytes(), str(file))
