"""Save calibration text while the model writes it, so that an interrupted run can continue."""

import time
from pathlib import Path
from typing import Any

from torch import Tensor

from bitwright.store.scratch import Saved, is_intact, save_with_notes

#: A work folder has one such file, which belongs to whichever text was last being written there.
UNFINISHED_FILE = f"tokens-{'0' * 20}.safetensors.unfinished"

#: Writing goes on for this many times as long as the last save took, so saving costs about 3% of the time.
SAVE_INTERVAL = 30


class UnfinishedText:
    """This file holds a text's progress. `key` identifies the model, and `room` bounds the file and its draft."""

    def __init__(self, path: Path, key: str, room: int) -> None:
        self.path = path
        self.key = key
        self._room = room
        self._next_save = 0.0

    def load(self, settings: str) -> Saved | None:
        """Return the saved progress. One that is damaged, or of another model or other `settings`, is removed."""
        if self.path.exists() and is_intact(self.path):
            saved = Saved(self.path)
            if saved.notes()["identity"] == [self.key, settings]:
                return saved
        self.path.unlink(missing_ok=True)
        return None

    def is_due(self) -> bool:
        """Return whether enough time has passed since the last save."""
        return time.monotonic() >= self._next_save

    def save(self, settings: str, tensors: dict[str, Tensor], notes: dict[str, Any]) -> None:
        """Replace the saved progress. If there is no room for this state, the earlier one stays."""
        if 2 * sum(tensor.nbytes for tensor in tensors.values()) > self._room:
            return
        start = time.monotonic()
        save_with_notes(tensors, notes | {"identity": [self.key, settings]}, self.path)
        end = time.monotonic()
        self._next_save = end + SAVE_INTERVAL * (end - start)
