"""Read a finished output or ladder back from its folder, and refuse one that must not be published."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from bitwright.allocate.plan import PLAN_FILE, load_plan, load_record
from bitwright.errors import BitwrightError
from bitwright.formats.labels import CARD_FILE
from bitwright.pipeline.ladder import LADDER_FILE, LadderRecord, suggested
from bitwright.pipeline.manifest import MANIFEST_FILE, load_manifest
from bitwright.pipeline.quantized import Quantized
from bitwright.report.html.output import REPORT_FILE
from bitwright.store.files import is_inside


class Output(NamedTuple):
    """What goes into one repository."""

    folder: Path
    #: The files that Bitwright wrote there, by their paths from that folder.
    names: tuple[str, ...]
    #: Its only size, or the one that its card suggests.
    main: Quantized
    #: What follows the repository's name, for one size of a ladder that needs a repository for each.
    suffix: str = ""


def read_outputs(folder: Path) -> list[Output]:
    """Return what a folder holds. Only GGUF has several sizes in a repository, since other runtimes read its root."""
    if (folder / LADDER_FILE).is_file():
        return _read_ladder(folder, load_record(LadderRecord, folder / LADDER_FILE))
    if not (folder / MANIFEST_FILE).is_file():
        raise BitwrightError(
            f"{folder} has neither {MANIFEST_FILE} nor {LADDER_FILE}. Name a folder that quantize or convert wrote."
        )
    return [_read_one(folder)]


def _read_one(folder: Path, suffix: str = "") -> Output:
    size = _read_size(folder, folder)
    documents = [name for name in (CARD_FILE, REPORT_FILE) if (folder / name).exists()]
    return Output(
        folder, _present(folder, [*size.manifest.written, PLAN_FILE, MANIFEST_FILE, *documents]), size, suffix
    )


def _read_ladder(folder: Path, record: LadderRecord) -> list[Output]:
    rungs = list(record.rungs.items())
    if not rungs:
        raise BitwrightError(f"{folder} has no finished size yet. Run its quantize command again.")
    _present(folder, [f"{rung.records}/{MANIFEST_FILE}" for _, rung in rungs])
    if load_manifest(folder / rungs[0][1].records).format != "gguf":
        return [_read_one(folder / rung.records, f"-{stem.rpartition('-')[2]}") for stem, rung in rungs]
    sizes = sorted((_read_size(folder / rung.records, folder) for _, rung in rungs), key=lambda size: size.file_bytes)
    # The user may have deleted a document, but `_read_size` has seen to it that no weights are missing.
    names = [name for name in (*record.written, LADDER_FILE) if (folder / name).exists()]
    return [Output(folder, _present(folder, names), suggested(sizes))]


def _read_size(records: Path, folder: Path) -> Quantized:
    """Return the size whose plan and manifest are in `records`, and whose weights are in `folder`."""
    manifest = load_manifest(records)
    if not manifest.passed:
        raise BitwrightError(f"{records} failed its checks, so it is not published. {' '.join(manifest.failures)}")
    if not manifest.written:
        raise BitwrightError(
            f"{records} is from a release that neither checked nor listed its files, and that could copy private ones. "
            f"Write it again with quantize --plan {records / PLAN_FILE}."
        )
    weights = manifest.weights
    for name in _present(folder, weights):
        if (folder / name).stat().st_size != weights[name]:
            raise BitwrightError(f"{folder / name} has not the size at which it was checked. Write the output again.")
    return Quantized(folder, load_plan(records / PLAN_FILE), manifest, files=weights)


def _present(folder: Path, names: Iterable[str]) -> tuple[str, ...]:
    """Return these names, and refuse any that is not a file within the folder."""
    names = tuple(dict.fromkeys(names))
    for name in names:
        if not is_inside(name) or not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise BitwrightError(f"{name} leads out of {folder}, so it is not published. Put the file itself there.")
        if not (folder / name).is_file():
            raise BitwrightError(f"{folder / name} is missing. Put it back, or write the output again.")
    return names
