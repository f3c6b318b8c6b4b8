import threading

import pytest
import torch

from bitwright.backend.streams import own_stream, side_by_side
from bitwright.store import pinned

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA"))]


def test_tasks_run_together_as_far_as_they_fit():
    shares, running, seen, done, meeting = [0.3, 0.3, 0.3, 0.9, 2.0, 0.1], set(), [], [], threading.Barrier(3)

    def work(task):
        running.add(task)
        if task < 3:
            meeting.wait(60)
        seen.append(running.copy())
        running.remove(task)

    side_by_side(work, list(enumerate(shares)), 4, done.append)
    assert sorted(done) == list(range(6)) and {0, 1, 2} in seen
    assert all(len(own) == 1 or sum(shares[task] for task in own) <= 1 for own in seen)


def test_after_a_failure_no_task_is_begun():
    begun = []
    with pytest.raises(ZeroDivisionError):
        side_by_side(lambda task: begun.append(task) or 1 / task, [(1, 1.0), (0, 1.0), (2, 1.0)], 4, lambda _: None)
    assert begun == [1, 0]


@pytest.mark.parametrize("device", DEVICES)
def test_a_stream_sees_what_came_before_it_and_is_finished_after(device):
    size, found = 4096 if device == "cuda" else 16, []

    def work(task):
        x = torch.full((size, size), float(task), device=device) @ torch.eye(size, device=device)
        with own_stream(x.device):
            y = x @ torch.eye(size, device=device)
        found.append(bool((y == task).all()))

    side_by_side(work, [(task, 0.0) for task in range(1, 13)], 6, lambda _: None)
    assert found == [True] * 12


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
