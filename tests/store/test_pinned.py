import pytest
import torch

from bitwright.store import pinned

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.device)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("readers", [1, 3])
def test_bytes_travel_whole_in_pieces(device, readers, monkeypatch):
    monkeypatch.setattr(pinned, "PIECE_BYTES", 64)
    values = torch.arange(7 * 33.0).view(7, 33).to(device).T[1:]
    data = b"header" + b"".join(map(bytes, pinned.pieces(values)))

    def read(start, buffer):
        buffer[:] = data[start : start + len(buffer)]

    pinned.fill(found := torch.empty(values.shape, device=device), read, 6, readers)
    assert found.equal(values) and not list(pinned.pieces(values[:0]))
