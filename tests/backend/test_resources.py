import os

import pytest
import torch

import bitwright
from bitwright.backend.memory import total_memory
from bitwright.backend.resources import Resources


def test_a_card_whose_driver_is_too_old_is_not_used(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert Resources.of(None, None).device.type != "cuda"
    with pytest.raises(bitwright.BitwrightError, match="no device 'cuda'"):
        Resources.of("cuda", None)


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), bitwright.BitwrightError),
        (RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GB)"), bitwright.BitwrightError),
        (RuntimeError("another fault"), RuntimeError),
    ],
)
def test_a_device_that_runs_out_of_memory_gives_a_remedy(error, raised):
    with pytest.raises(raised), Resources.of("cpu", None).claimed(0, ""):
        raise error


def test_memory_is_known_without_sysconf(monkeypatch):
    """As on Windows."""
    expected = total_memory()
    monkeypatch.delattr(os, "sysconf", raising=False)
    assert total_memory() == expected > 10**9
