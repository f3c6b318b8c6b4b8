"""However a run ends early, the same command finishes it with the same bytes."""

import contextlib
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from running import Listener

import bitwright
from bitwright.measure import measurements
from bitwright.store import scratch, writer

SETTINGS = {"bpw": 6, "tokens": 512}
# Forks a run for each line that it reads, which saves importing torch again. The run is killed at a random moment
# within the named stage.
DRIVER = """
import os, signal, sys, contextlib, torch, bitwright, bitwright.commands.quantize

torch.set_num_threads(1)

class Killer(bitwright.Reporter):
    @contextlib.contextmanager
    def stage(self, title, total):
        calls = iter(range(int(moment)) if title == stage else ())
        def count(frame, event, argument):
            if event == "c_call" and argument.__name__ in ("write", "replace", "cumsum", "readinto"):
                if next(calls, None) is None:
                    os.kill(os.getpid(), signal.SIGKILL)
        sys.setprofile(count if title == stage else None)
        yield lambda _: None
        sys.setprofile(None)

for line in sys.stdin:
    source, output, stage, moment = line.strip().split("|")
    if not (child := os.fork()):
        bitwright.quantize(source, output, bpw=6, tokens=512, reporter=Killer())
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""
STAGES = [
    "Checking the weights",
    "Writing calibration text",
    "Measuring",
    "Measuring",
    "Pricing",
    "Rounding",
    "Writing",
]


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def expected(moe, tmp_path_factory):
    return weights(bitwright.quantize(moe, tmp_path_factory.mktemp("resume") / "out", **SETTINGS).output)


def test_kills_at_random_moments_of_every_stage(moe, tmp_path, out):
    chooser = random.Random(0)
    runs = [(tmp_path / "clean", "none"), *((out, stage) for stage in (*STAGES, "Comparing", "none"))]
    script = "".join(f"{moe}|{folder}|{stage}|{chooser.randrange(4, 14)}\n" for folder, stage in runs)
    result = subprocess.run([sys.executable, "-c", DRIVER], input=script, capture_output=True, text=True, check=True)
    assert list(map(int, result.stdout.split())) == [0, *[-signal.SIGKILL] * (len(STAGES) + 1), 0], result.stderr
    assert weights(out) == weights(tmp_path / "clean")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clean", "out"]


def test_a_disk_that_fills_again_and_again(moe, out, expected, monkeypatch):
    failures, raw_bytes = 0, scratch.raw_bytes

    def filling(tensor):
        if next(room, None) is None:
            raise OSError(28, "No space left on device")
        return raw_bytes(tensor)

    for module in (scratch, writer):
        monkeypatch.setattr(module, "raw_bytes", filling)
    while not out.exists():
        room = iter(range(20 + 3 * failures))
        try:
            bitwright.quantize(moe, out, **SETTINGS)
        except OSError:
            failures += 1
    assert failures > 4 and weights(out) == expected


def test_a_second_size_reuses_measurements_and_prices(moe, tmp_path):
    listener = Listener()
    for bpw in (5, 7):
        bitwright.quantize(moe, tmp_path / str(bpw), bpw=bpw, tokens=512, work_dir=tmp_path / "work", reporter=listener)
    assert [listener.stages.count(stage) for stage in ("Measuring", "Pricing", "Rounding")] == [1, 1, 2]


def test_rebuilt_hessians_give_the_same_bytes(moe, out, expected, monkeypatch):
    monkeypatch.setattr(measurements, "KEPT_HESSIAN_BYTES", 0)
    assert weights(bitwright.quantize(moe, out, **SETTINGS).output) == expected


@pytest.mark.parametrize("to", ["mlx", "autoround"])
def test_pieces_of_a_few_experts_join_up(moe, tmp_path, batches, to):
    whole = bitwright.quantize(moe, tmp_path / "whole", to=to, bits=4, effort="quick").output
    batches(elements=3 * 96 * 96)
    assert weights(bitwright.quantize(moe, tmp_path / "pieces", to=to, bits=4, effort="quick").output) == weights(whole)


def test_two_ray_nodes_give_the_same_bytes_though_a_worker_is_killed(moe, tmp_path, out, calibrated):
    import psutil
    from ray.cluster_utils import Cluster

    expected = weights(bitwright.quantize(moe, tmp_path / "local", bpw=5, **calibrated).output)
    node = {"num_cpus": torch.get_num_threads(), "node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
    cluster, killed = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False}), []

    def kill_a_busy_worker():
        while not killed and not out.exists():
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if not killed and "_run_remotely" in " ".join(process.cmdline()) and list(work.glob("priced-*/*")):
                        process.kill()
                        killed.append(process.pid)
            time.sleep(0.002)

    work = Path(f"{out}.work")
    try:
        cluster.add_node(**node)
        threading.Thread(target=kill_a_busy_worker, daemon=True).start()
        bitwright.quantize(moe, out, ray=cluster.address, bpw=5, **calibrated)
    finally:
        killed.append(None)
        cluster.shutdown()
    assert killed[0] and weights(out) == expected


def test_a_dead_ray_address_is_refused_at_once(moe, out):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(bitwright.BitwrightError, match="Cannot reach a Ray cluster"):
            bitwright.quantize(moe, out, ray=f"127.0.0.1:{unused.getsockname()[1]}", **SETTINGS)
