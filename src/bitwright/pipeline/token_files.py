"""The files of calibration tokens in a work folder: their names, and how windows are stored in them."""

from collections.abc import Sequence
from pathlib import Path

from bitwright.calibrate.windows import (
    Windows,
)
from bitwright.model.run.blocks import Images
from bitwright.pipeline import keys
from bitwright.pipeline.source import Source
from bitwright.store.scratch import Saved, save_atomically


class TokenFiles:
    """The paths of one model's tokens in a work folder, including those that earlier releases saved."""

    def __init__(self, source: Source, work: Path) -> None:
        self._source = source
        self._work = work

    def path(self, key: str) -> Path:
        """Return the file for a key, which is the hash of the tokens or of how the model wrote them."""
        return self._work / f"tokens-{key[:20]}.safetensors"

    def written_path(self, purpose: str, shape: Sequence[int], seed: int) -> Path:
        """Return the file in which this release saves a text that the model writes."""
        return self.path(keys.written_text(self._source, purpose, shape, seed))

    def released_path(self, purpose: str, shape: Sequence[int], seed: int) -> Path | None:
        """Return the file in which an earlier release saved that text, if it still serves.

        Its name leaves out the stop tokens. So it is stamped with today's key when it is first met, and serves only
        while that stays the same.
        """
        path = self.path(keys.released_text(self._source, purpose, shape, seed))
        if not path.exists():
            return None
        stamp = path.with_name(f"{path.name}.for-{keys.written_text(self._source, purpose, shape, seed)}")
        if not any(self._work.glob(f"{path.name}.for-*")):
            stamp.touch()
        return path if stamp.exists() else None

    def find_written(self, purpose: str, shape: Sequence[int], seed: int) -> Path:
        """Return an earlier release's file of that text if it serves, and otherwise this release's path for it."""
        return self.released_path(purpose, shape, seed) or self.written_path(purpose, shape, seed)


def save_windows(windows: Windows, path: Path) -> None:
    """Save windows as the tensors `calibration` and `held_out`, with each row's pictures under `ROW.NAME`."""
    tensors = {"calibration": windows.calibration}
    if windows.held_out is not None:
        tensors["held_out"] = windows.held_out
    for row, images in enumerate(windows.images):
        tensors |= {f"{row}.{name}": value for name, value in images.items()}
    save_atomically(tensors, path)


def load_windows(path: Path) -> Windows:
    """Read the windows that `save_windows` stored."""
    saved = Saved(path).load_all()
    ids = saved.pop("calibration")
    held_out = saved.pop("held_out", None)
    images: list[Images] = [{} for _ in ids] if saved else []
    for key, value in saved.items():
        row, _, name = key.partition(".")
        images[int(row)][name] = value
    return Windows(ids, held_out, tuple(images))
