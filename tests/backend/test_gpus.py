"""Choosing GPUs, and the settings, streams and memory of a device, with stand-ins for the driver."""

import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from running import Listener
from simulated import DEVICE, simulated

from bitwright import BitwrightError
from bitwright.backend import device, matmul, memory
from bitwright.backend.resources import Resources
from bitwright.backend.workers import machine_workers
from bitwright.pipeline import selftest
from bitwright.solver import placement
from bitwright.store import pinned

GB = 10**9


def install_gpus(monkeypatch, free_gigabytes):
    """Each GPU has 80 GB. One whose entry is None raises when it is asked."""

    def free_memory(backend):
        if (free := free_gigabytes[backend.device.index or 0]) is None:
            raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
        return free * GB

    monkeypatch.setattr(device.Cuda, "count", staticmethod(lambda: len(free_gigabytes)))
    monkeypatch.setattr(device.Cuda, "free_memory", free_memory)
    monkeypatch.setattr(device.Cuda, "total_memory", lambda _: 80 * GB)
    monkeypatch.setattr(device.Cuda, "has_bfloat16", lambda _: True)


@pytest.mark.parametrize(
    ("asked", "free", "callers", "count", "least_free"),
    [
        ("cuda", [79, 78, 77], 0, 3, 77),
        ("cuda", [2, 79, 40, 39], 1, 2, 40),
        ("auto", [None, 2, 79], 2, 1, 79),
        ("auto", [79, None], 0, 1, 79),
        ("cuda", [2, 30, 10], 1, 1, 30),
        ("cuda:0", [2, 79, 79], 0, 1, 2),
        ("cuda:1", [79, 60, 79], 1, 1, 60),
    ],
)
def test_busy_gpus_are_left_alone_unless_named(monkeypatch, asked, free, callers, count, least_free):
    install_gpus(monkeypatch, free)
    resources = Resources.of(asked, None)
    workers = machine_workers(resources)
    assert resources.device == torch.device("cuda", callers)
    assert (workers.count, workers.capacity().free) == (count, least_free * GB)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("CUDA error: out of memory", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("cusolver error: CUSOLVER_STATUS_ALLOC_FAILED", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("out of resource: shared memory", False),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_each_way_to_run_out_of_memory_is_known(text, expected):
    assert device.is_out_of_memory(RuntimeError(text)) == expected


def test_a_callers_lower_precision_is_undone_and_given_back(monkeypatch):
    backends = torch.backends
    lowered = {backends.cuda.matmul: "tf32", backends.cudnn.conv: "tf32"}
    lowered |= {backends.mkldnn.matmul: "bf16", backends.mkldnn.conv: "bf16"}
    monkeypatch.setattr(matmul, "has_instruction", lambda _: True)  # as with AMX
    with matmul.true_float32(*lowered):  # which leaves the settings as the other tests expect them
        for operation, precision in lowered.items():
            operation.fp32_precision = precision
        with device.Cuda(torch.device("cuda")).computing():
            assert {operation.fp32_precision for operation in lowered} == {"ieee"}
        assert {operation: operation.fp32_precision for operation in lowered} == lowered


@pytest.fixture
def streams(monkeypatch):
    """Stand-ins for CUDA's streams, of which each thread has its own current one. The caller is on a side stream."""
    waits, local = [], threading.local()
    default, side = (
        SimpleNamespace(name=name, wait_stream=lambda other, name=name: waits.append((name, other.name)))
        for name in ("default", "side")
    )

    def current(_device=None):
        return getattr(local, "stream", default)

    @contextmanager
    def enter(stream):
        before = current()
        local.stream = stream
        yield
        local.stream = before

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", current)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda _device: default)
    monkeypatch.setattr(torch.cuda, "stream", enter)
    with enter(side):
        yield waits


def test_a_job_runs_on_the_stream_of_its_helper_threads(streams):
    with device.Cuda(torch.device("cuda")).computing():
        assert torch.cuda.current_stream().name == "default"
        assert streams == [("default", "side")]
    assert torch.cuda.current_stream().name == "side"
    assert streams[1:] == [("side", "default")]


def test_readers_copy_on_the_callers_stream(streams, monkeypatch):
    used = []

    class OnGpu(torch.Tensor):
        is_cuda = True

        def copy_(self, _source):
            used.append(torch.cuda.current_stream().name)

    monkeypatch.setattr(pinned, "PIECE_BYTES", 4)
    monkeypatch.setattr(pinned, "_buffer", lambda piece: torch.empty(len(piece), dtype=torch.uint8))
    pinned.fill(torch.zeros(10, dtype=torch.uint8).as_subclass(OnGpu), lambda *_: None, 0, readers=3)
    assert used == ["side"] * 3


def test_the_self_test_sees_damage_to_the_later_pieces_of_a_copy(monkeypatch):
    with simulated("cuda"):
        assert selftest._copy_fault(DEVICE) is None
        monkeypatch.setattr(selftest, "pieces", lambda tensor: sorted(pinned.pieces(tensor), key=len))
        assert "from the device" in selftest._copy_fault(DEVICE)
        monkeypatch.setattr(
            selftest, "fill", lambda tensor, read, *_, **__: pinned.fill(tensor[: pinned.PIECE_BYTES], read, 0, 1)
        )
        assert "to the device" in selftest._copy_fault(DEVICE)


def run_out_of_memory(*_, **__):
    raise RuntimeError("CUDA error: out of memory")


def test_the_self_test_does_not_remember_a_lack_of_memory(monkeypatch):
    monkeypatch.setattr(selftest, "generate_checkpoint", lambda *_: None)
    monkeypatch.setattr(selftest, "_job", lambda *_: (None, None))
    monkeypatch.setattr(selftest, "_kl", lambda *_: 1.0)
    selftest._fault.cache_clear()
    with simulated("cuda"):
        for copy, words in ((run_out_of_memory, "too little memory"), (lambda _: "it was tried again", "tried again")):
            monkeypatch.setattr(selftest, "_copy_fault", copy)
            with pytest.raises(BitwrightError, match=words):
                selftest.self_tested(Resources.of("meta", None), Listener())
    selftest._fault.cache_clear()


def test_a_passing_lack_of_memory_does_not_move_rounding_to_the_cpu(monkeypatch):
    def round_to_zero(W, *_, **__):
        return SimpleNamespace(decode=lambda: torch.zeros_like(W)), None

    placement._try_kernels.cache_clear()
    with simulated("cuda"):
        monkeypatch.setattr(placement, "gptq", run_out_of_memory)
        assert placement.cuda_failure(DEVICE) is None
        with pytest.raises(RuntimeError, match="out of memory"):
            placement.solver_device(DEVICE)
        monkeypatch.setattr(placement, "gptq", round_to_zero)
        monkeypatch.setattr(placement, "gptq_codebook", round_to_zero)
        assert placement.solver_device(DEVICE) == DEVICE
    placement._try_kernels.cache_clear()


def test_a_gpu_too_full_to_be_asked_has_nothing_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", run_out_of_memory)
    assert device.Cuda(torch.device("cuda")).free_memory() == 0


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/slurm/job_7/step_0", {"slurm/job_7/step_0/memory.max": "max", "slurm/job_7/memory.max": 1000}),
        ("0::/a/b", {"a/b/memory.max": 1000, "a/memory.max": 2000, "other/memory.max": 5}),
        ("5:cpu:/x\n4:hugetlb,memory:/job:7\n0::/", {"memory/job:7/memory.limit_in_bytes": 1000}),
        ("4:memory:/docker/not-mounted-here", {"memory/memory.limit_in_bytes": 1000}),
    ],
)
def test_the_tightest_cgroup_above_the_process_limits_its_memory(tmp_path, monkeypatch, membership, limits):
    files = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "Path", lambda first, *rest: Path(tmp_path, first.lstrip("/"), *rest))
    assert memory.total_memory() == 1000
