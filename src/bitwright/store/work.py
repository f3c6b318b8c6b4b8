"""The work folder: tokens, measurements, prices and rounded pieces, kept so that no step is taken twice."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bitwright.errors import BitwrightError
from bitwright.store.staging import locked
from bitwright.textfiles import parse_json_object, read_bytes, write_json

WORK_VERSION = 1
MARKER = "bitwright_work.json"
_LOCK = "bitwright_work.lock"


def beside(path: Path) -> Path:
    """The default work folder of an output or a plan."""
    path = path.absolute()
    return path.with_name(f"{path.name}.work")


def is_work_folder(folder: Path) -> bool:
    return (folder / MARKER).exists()


@contextmanager
def work_folder(folder: Path, *, named: bool, keep: bool = True) -> Iterator[Path]:
    """Hold a work folder against other runs. Unless `keep`, it is removed once the job has succeeded.

    Only a folder that the user `named` may already hold other things.
    """
    marker = folder / MARKER
    if folder.exists() and not (folder.is_dir() and (named or marker.exists() or not any(folder.iterdir()))):
        raise BitwrightError(f"{folder} exists and is not a work folder. Move it, or name another with --work-dir.")
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / _LOCK, f"Another run is using {folder}. Wait for it, or name another --work-dir."):
        try:
            _stamp(marker)
            yield folder
            _remove(folder, "rounded" if keep else "rounded|priced|measured|tokens")
        finally:
            if (created or not keep) and {path.name for path in folder.iterdir()} <= {MARKER, _LOCK}:
                shutil.rmtree(folder)


def _remove(folder: Path, kinds: str) -> None:
    for saved in folder.iterdir():
        if re.fullmatch(rf"({kinds})-[0-9a-f]{{20}}(\.safetensors.*)?", saved.name):
            shutil.rmtree(saved) if saved.is_dir() else saved.unlink()


def _stamp(marker: Path) -> None:
    if not marker.exists() or not marker.stat().st_size:
        write_json(marker, {"kind": "bitwright.work", "version": WORK_VERSION})
    version = parse_json_object(read_bytes(marker), str(marker)).get("version")
    if version != WORK_VERSION:
        raise BitwrightError(
            f"{marker.parent} has work-folder version {version}, and this release reads {WORK_VERSION}. "
            "Upgrade Bitwright, or name another --work-dir."
        )
