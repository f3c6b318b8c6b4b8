"""Make outputs appear whole or not at all, and never in the place of something else."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from bitwright.errors import BitwrightError
from bitwright.sizes import format_size

#: Whatever Bitwright keeps within an unfinished output has a name with this prefix.
OURS = ".bitwright-"
#: Linux, macOS and Windows put these in a fresh volume.
_SYSTEM_FILES = (
    *("lost+found", ".DS_Store", ".fseventsd", ".Spotlight-V100", ".Trashes"),
    *("$RECYCLE.BIN", "System Volume Information"),
)


def check_new(path: Path, *, folder: bool) -> None:
    """Refuse an output path that is taken or cannot be written. An empty folder may become the output folder."""
    if os.path.lexists(path) and not (folder and _is_empty(path)):
        raise BitwrightError(f"{path} already exists, and Bitwright overwrites nothing. Name a new output.")
    if not is_writable(path):
        place = _nearest_existing(path.absolute())
        raise BitwrightError(f"Cannot create {path}: {place} is not a writable folder. Name another output.")


def is_writable(folder: Path) -> bool:
    """Return whether files can be put in a folder, which need not exist yet."""
    place = _nearest_existing(folder.absolute())
    return place.is_dir() and os.access(place, os.W_OK)


def new_file(name: str | os.PathLike[str] | None) -> Path | None:
    """Check that an optional output file can be created, and return its path."""
    if name is None:
        return None
    path = Path(name).expanduser()
    check_new(path, folder=False)
    return path


def check_space(needs: dict[Path, int], remedy: str = "") -> None:
    """Refuse a job whose files, summed per disk, would not fit."""
    totals: dict[int, int] = {}
    for path, nbytes in needs.items():
        place = _nearest_existing(path.absolute())
        disk = place.stat().st_dev
        totals[disk] = totals.get(disk, 0) + nbytes
        free = shutil.disk_usage(place).free
        if totals[disk] > free:
            raise BitwrightError(
                f"This job needs {format_size(totals[disk])} on the disk of {place}, which has {format_size(free)} "
                f"free. Make room, or put the output, --work-dir or HF_HOME on another disk{remedy}."
            )


@contextmanager
def locked(lock_file: Path, complaint: str) -> Iterator[None]:
    """Hold a lock against other runs. The system releases it when a run is killed."""
    try:
        held = FileLock(lock_file).acquire(blocking=False)
    except Timeout as error:
        raise BitwrightError(complaint) from error
    with held:
        yield


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder, whose files appear at `path` if the block succeeds.

    A folder that is there already is filled from within: it may be a mount point, a link or someone's current folder.
    """
    path = path.absolute()
    within = path.is_dir()
    stage = path / f"{OURS}partial" if within else path.with_name(f".{path.name}.bitwright-partial")
    with scratch_folder(stage, path) as scratch:
        yield scratch
        if within:
            _fill(scratch, path)
        else:
            _publish(scratch, path)


@contextmanager
def scratch_folder(stage: Path, output: Path) -> Iterator[Path]:
    """Yield an empty folder within `stage`, which is locked against other runs and removed afterwards."""
    scratch = stage / "output"
    stage.mkdir(parents=True, exist_ok=True)
    with locked(stage / "lock", f"Another run is writing {output}. Wait for it, or name another output."):
        try:
            shutil.rmtree(scratch, ignore_errors=True)  # A killed run may have left one.
            scratch.mkdir()
            yield scratch
        finally:
            shutil.rmtree(stage, ignore_errors=True)


def write_new(path: Path, text: str) -> None:
    """Create a text file. If its name was taken in the meantime, that file stays and this one goes beside it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = aside(path)
    try:
        scratch.write_text(text, encoding="utf-8")
    except OSError:
        scratch.unlink(missing_ok=True)
        raise
    if os.path.lexists(path):
        raise BitwrightError(f"{path} appeared while the job ran. The finished output is {scratch}.")
    scratch.rename(path)


def _publish(scratch: Path, path: Path) -> None:
    """Rename a finished folder to the output. If the name has been taken, keep the folder beside it."""
    try:
        scratch.rename(path)  # This fails rather than replace anything but an empty folder.
    except OSError as error:
        moved = scratch.rename(aside(path))
        raise BitwrightError(f"{path} appeared while the job ran. The finished output is {moved}.") from error


def _fill(scratch: Path, path: Path) -> None:
    """Move finished files into an output folder that exists already, and that must still be empty."""
    if not _is_empty(path):
        moved = scratch.rename(aside(path / "output"))
        raise BitwrightError(f"Other files appeared in {path} while the job ran. The finished output is {moved}.")
    # Loaders start from the config, so it comes last.
    for file in sorted(scratch.iterdir(), key=lambda file: file.stem == "config"):
        file.rename(path / file.name)


def _is_empty(path: Path) -> bool:
    """Return whether a path is a folder with nothing in it but our files and the system's."""
    return path.is_dir() and all(file.name.startswith(OURS) or file.name in _SYSTEM_FILES for file in path.iterdir())


def aside(path: Path) -> Path:
    """Return a path beside this one, with a random suffix."""
    return path.with_name(f"{path.name}-{secrets.token_hex(4)}")


def _nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if place.exists())
