"""However a run ends early, the same command finishes it with the same bytes."""

import random
import signal
import subprocess
import sys

import pytest
from running import Listener

import bitwright
from bitwright.measure import measurements
from bitwright.store import scratch, writer

SETTINGS = {"bpw": 6, "tokens": 512}
# Forks a run for each line that it reads, which saves importing it all again. The run is killed at a random moment
# within the named stage.
DRIVER = """
import os, signal, sys, contextlib, torch, bitwright, bitwright.commands.quantize
from transformers import AutoModelForCausalLM, AutoTokenizer, GraniteMoeForCausalLM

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


@pytest.mark.system
def test_kills_at_random_moments_of_every_stage(moe, tmp_path, out):
    chooser = random.Random(0)
    runs = [(tmp_path / "clean", "none"), *((out, stage) for stage in (*STAGES, "Comparing", "none"))]
    script = "".join(f"{moe}|{folder}|{stage}|{chooser.randrange(4, 14)}\n" for folder, stage in runs)
    result = subprocess.run([sys.executable, "-c", DRIVER], input=script, capture_output=True, text=True, check=True)
    assert list(map(int, result.stdout.split())) == [0, *[-signal.SIGKILL] * (len(STAGES) + 1), 0], result.stderr
    assert weights(out) == weights(tmp_path / "clean")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clean", "out"]


@pytest.mark.system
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


@pytest.mark.families
def test_rebuilt_hessians_give_the_same_bytes(moe, out, expected, monkeypatch):
    monkeypatch.setattr(measurements, "KEPT_HESSIAN_BYTES", 0)
    assert weights(bitwright.quantize(moe, out, **SETTINGS).output) == expected


@pytest.mark.families
@pytest.mark.parametrize("to", ["mlx", "autoround"])
def test_pieces_of_a_few_experts_join_up(moe, tmp_path, batches, to):
    whole = bitwright.quantize(moe, tmp_path / "whole", to=to, bits=4, effort="quick").output
    batches(elements=3 * 96 * 96)
    assert weights(bitwright.quantize(moe, tmp_path / "pieces", to=to, bits=4, effort="quick").output) == weights(whole)
