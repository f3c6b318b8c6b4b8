"""Open the entries of a work folder, in which the stages save their results.

An entry is a folder that is named by a key from `pipeline/keys.py`. A stage opens its entry, and then computes only
the files that are not there. So whatever cannot be trusted must be gone by then.
"""

from pathlib import Path

from bitwright.progress import Reporter
from bitwright.store.damage import discard_damaged

#: Every file of an entry but the hidden ones.
ALL_FILES = "[!.]*"


def open_entry(folder: Path, reporter: Reporter, checked: set[Path], files: str = ALL_FILES) -> Path:
    """Create the entry `folder` if it is new, remove its partial and damaged files, and return it.

    Args:
        checked: The entries whose checksums this job has read. They are not read again, and `folder` joins them.
        files: A glob for the files whose checksums are read.
    """
    folder.mkdir(exist_ok=True)
    for leftover in folder.glob("*.partial"):  # A run that was killed while it saved leaves these.
        leftover.unlink(missing_ok=True)
    if folder not in checked:
        discard_damaged(folder.glob(files), reporter)
        checked.add(folder)
    return folder
