import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from running import block_model

import bitwright
from bitwright.backend import resources, threads
from bitwright.backend.threads import overlapped, overlapping
from bitwright.model.run.blocks import BlockModel


@pytest.fixture(autouse=True)
def _two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_two_items_run_at_once_and_come_back_in_order():
    both = threading.Barrier(2, timeout=30)

    def work(number):
        both.wait()
        time.sleep(0.01 * (number % 2 == 0))
        return number, torch.get_num_threads(), torch.is_grad_enabled()

    with torch.no_grad(), overlapping(allowed=True), overlapped(work, zip(range(6))) as results:
        assert list(results) == [(number, 1, False) for number in range(6)]
    assert torch.get_num_threads() == 2


def test_a_lone_item_gets_all_the_threads():
    with overlapping(allowed=True), overlapped(torch.get_num_threads, [()]) as results:
        assert list(results) == [2]


def test_a_failure_leaves_nothing_running():
    started, alive = [], threading.active_count()

    def work(number):
        started.append(number)
        return 1 / number

    with pytest.raises(ZeroDivisionError), overlapping(allowed=True), overlapped(work, zip(range(99))) as results:
        list(results)
    assert len(started) <= 3 and threading.active_count() == alive and torch.get_num_threads() == 2


def test_running_the_head_leaves_the_model_alone_for_other_threads(dense, monkeypatch):
    model = block_model(dense)
    with model.loaded("head"):
        monkeypatch.delattr(BlockModel, "_tape")
        assert model.head(torch.ones(1, 3, model.inventory.hidden))[1].shape == (1, 3, tiny.VOCABULARY)


@pytest.mark.families
@pytest.mark.parametrize("family", ["llama", "glm4_moe"])
def test_helpers_side_by_side_give_the_bytes_of_one_alone(source_of, family, text, tmp_path, monkeypatch):
    settings, pools = {"bpw": 6, "effort": "max", "calibration": text, "tokens": 4096}, []

    def pool(_, **options):
        pools.append(helpers)
        return ThreadPoolExecutor(helpers, **options)

    monkeypatch.setattr(threads, "ThreadPoolExecutor", pool)
    monkeypatch.setattr(resources, "total_memory", lambda: 10**11)
    outputs = []
    for helpers in (1, 2):
        outputs.append(tiny.tensors(bitwright.quantize(source_of(family), tmp_path / str(helpers), **settings).output))
    assert set(pools) == {1, 2} and all(outputs[0][name].equal(tensor) for name, tensor in outputs[1].items())
