import os
import time

import pytest
import torch

from bitwright.store.scratch import Journal, Saved


def test_steps_land_in_order_with_the_values_of_their_moment(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: time.sleep(0.01))
    value = torch.zeros(3)
    with Journal() as journal:
        for name in ("a", "b", "b"):
            journal.save({"value": value}, tmp_path / name)
            value += 1
        journal.remove(tmp_path / "a")
    assert [path.name for path in tmp_path.iterdir()] == ["b"]
    assert Saved(tmp_path / "b").load("value").tolist() == [2, 2, 2]


def test_nothing_is_removed_after_a_save_has_failed(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "old").touch()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"), Journal() as journal:
        journal.save({"value": torch.zeros(3)}, tmp_path / "new")
        journal.remove(tmp_path / "old")
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
