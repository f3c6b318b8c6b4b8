"""Find the work files that no longer hold what was saved. They are removed, and so made again like any absent one."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from bitwright.errors import BitwrightError
from bitwright.progress import Reporter
from bitwright.store.scratch import Saved, is_intact

_TOKENS = re.compile(r"tokens-[0-9a-f]{20}\.safetensors")
_SECTOR = 512


def discard_damaged(files: Iterable[Path], reporter: Reporter, sound: Callable[[Path], bool] = is_intact) -> None:
    """Remove the files that are not `sound`, and tell the user that their work is done again."""
    sizes = {file: file.stat().st_size for file in sorted(files)}
    if not sizes:
        return
    damaged = []
    with reporter.stage("Checking saved work", sum(sizes.values())) as advance:
        for file, size in sizes.items():
            if not sound(file):
                file.unlink()
                damaged.append(file)
            advance(size)
    if damaged:
        others = f" and {len(damaged) - 1} more" if len(damaged) > 1 else ""
        reporter.notice(f"Some saved work is damaged, so it is done again: {damaged[0]}{others}.")


def discard_damaged_tokens(work: Path, reporter: Reporter) -> None:
    """Remove the damaged files of calibration tokens from a work folder."""
    files = (file for file in work.iterdir() if _TOKENS.fullmatch(file.name))
    discard_damaged(files, reporter, lambda file: is_intact(file) or _are_early_tokens(file))


def _are_early_tokens(path: Path) -> bool:
    """Release 0.3.0 saved no checksum. Its tokens are kept unless they are cut short or a sector reads as zeros."""
    with path.open("rb") as file:
        if not file.read(32)[8:].startswith(b'{"__metadata__":{}'):
            return False
    try:
        saved = Saved(path).load_all()
    except BitwrightError:
        return False
    ids = [saved[name].numpy().tobytes() for name in ("calibration", "held_out") if name in saved]
    return "calibration" in saved and not any(bytes(_SECTOR) in data for data in ids)
