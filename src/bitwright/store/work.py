"""Manage the work folder, which keeps tokens, statistics, predicted losses and rounded pieces for a rerun."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bitwright.errors import BitwrightError
from bitwright.store.staging import OURS, is_writable, locked
from bitwright.textfiles import parse_json_object, read_bytes, write_json

WORK_VERSION = 1
MARKER = "bitwright_work.json"
_LOCK = "bitwright_work.lock"
_FAILED = "bitwright_work.failed"
#: The name of each saved result starts with one of these.
_ALL_KINDS = "source|rounded|priced|measured|observed|traced|tokens"


def beside(path: Path) -> Path:
    """Return the default work folder of an output or a plan.

    It lies beside the output, or inside an output folder whose parent is no place for it.
    """
    path = path.absolute()
    outer = path.with_name(f"{path.name}.work")
    inner = path / f"{OURS}work"
    if is_work_folder(outer) or not path.is_dir():
        return outer
    parent_is_unfit = os.path.ismount(path) or path.is_symlink() or path.samefile(".") or not is_writable(path.parent)
    return inner if parent_is_unfit or inner.exists() else outer


def is_work_folder(folder: Path) -> bool:
    """Return whether a folder has the marker of a work folder, or any saved result."""
    return folder.is_dir() and ((folder / MARKER).exists() or bool(_saved(folder, _ALL_KINDS)))


@contextmanager
def work_folder(folder: Path, *, named: bool, keep: bool = True, clears: bool = True) -> Iterator[Path]:
    """Hold a work folder against other runs. Unless `keep`, it is removed once the job has succeeded.

    Only a folder that the user `named` may already hold other things. A job that `clears` removes rounded pieces,
    which may otherwise be those of an unfinished one.
    """
    if folder.exists() and not _may_hold_work(folder, named=named):
        raise BitwrightError(f"{folder} exists and is not a work folder. Move it, or name another with --work-dir.")
    if not is_writable(folder):
        raise BitwrightError(f"The work folder {folder} cannot be written. Name another with --work-dir.")
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / _LOCK, f"Another run is using {folder}. Wait for it, or name another --work-dir."):
        try:
            _stamp(folder / MARKER)
            (folder / _FAILED).unlink(missing_ok=True)
            yield folder
            keep = keep or (folder / _FAILED).exists()
            if clears:
                _remove_saved(folder, "source|rounded" if keep else _ALL_KINDS)
        finally:
            if (created or not keep) and {path.name for path in folder.iterdir()} <= {MARKER, _LOCK}:
                shutil.rmtree(folder, ignore_errors=True)  # A mount point stays, as does a held lock on Windows.


def keep_after_failure(folder: Path) -> None:
    """Have a held work folder outlive this job, whose output failed a check, as if the user had named it.

    Its rounded pieces still go, since they may be what is wrong.
    """
    (folder / _FAILED).touch()


def _may_hold_work(folder: Path, *, named: bool) -> bool:
    if not folder.is_dir():
        return False
    return named or is_work_folder(folder) or not any(folder.iterdir())


def _remove_saved(folder: Path, kinds: str) -> None:
    for saved in _saved(folder, kinds):
        if saved.is_dir():
            shutil.rmtree(saved)
        else:
            saved.unlink()


def _saved(folder: Path, kinds: str) -> list[Path]:
    """Return the saved results, drafts included, whose kind matches the pattern `kinds`."""
    pattern = rf"({kinds})-[0-9a-f]{{20}}(\.safetensors.*)?"
    return [path for path in folder.iterdir() if re.fullmatch(pattern, path.name)]


def _stamp(marker: Path) -> None:
    """Write the work folder's marker, or refuse a folder whose marker has another version."""
    version = None
    with suppress(BitwrightError):  # An absent or damaged marker is written anew, since each file has its checksum.
        version = parse_json_object(read_bytes(marker), str(marker)).get("version")
    if version is None:
        write_json(marker, {"kind": "bitwright.work", "version": WORK_VERSION})
    elif version != WORK_VERSION:
        raise BitwrightError(
            f"{marker.parent} has work-folder version {version}, and this release reads {WORK_VERSION}. "
            "Upgrade Bitwright, or name another --work-dir."
        )
