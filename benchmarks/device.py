"""Check and time a device on a few generated layers of Qwen3-8B's and Qwen3-30B-A3B's shapes. It needs no network.

With --whole, it times all the layers of Qwen3-8B's shape instead.
"""

import argparse
import shutil
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
from shapes import SHAPES, inventory_of, launches
from speed import Stopwatch

import bitwright
from bitwright.backend.resources import Resources
from bitwright.model.tiny import generate_checkpoint
from bitwright.pipeline import duration
from bitwright.pipeline.calibration import token_count
from bitwright.pipeline.request import Settings

#: For the check, which the CPU must run too.
CHECK_TOKENS, CHECK_VOCABULARY, CHECK_EXPERTS = 2560, 2048, 16
#: The aim for the whole model on an H100.
AIM_SECONDS = 300


def check(name: str, config: dict, folder: Path, device: str) -> None:
    """Quantize one layer on the device and on the CPU, score the outputs on both, and stop if they disagree."""
    smaller = {"num_hidden_layers": 1, "vocab_size": CHECK_VOCABULARY}
    smaller |= {"num_experts": min(CHECK_EXPERTS, config["num_experts"])} if "num_experts" in config else {}
    model, work = generate_checkpoint(folder / "check", config | smaller), folder / "check-work"
    settings = {"bits": 4, "tokens": CHECK_TOKENS, "work_dir": work}
    outputs = [bitwright.quantize(model, folder / "on-device", device=device, **settings).output]
    for saved in work.glob("measured-*"):  # the tokens stay
        shutil.rmtree(saved)
    outputs.append(bitwright.quantize(model, folder / "on-cpu", device="cpu", precision="float32", **settings).output)
    ours, theirs = (score.kl for score in bitwright.compare(model, outputs, windows=2, device=device).artifacts)
    again = bitwright.compare(model, outputs[1:], windows=2, device="cpu").artifacts[0].kl
    print(f"{name}: the device's output has {ours / theirs:.3f} of the KL of the CPU's,", end=" ")
    print(f"and it scores that at {theirs / again:.4f} of the CPU's figure", flush=True)
    if abs(ours / theirs - 1) > 0.1 or abs(theirs / again - 1) > 0.01:
        raise SystemExit("The device departs from the CPU.")


def time_stages(name: str, config: dict, folder: Path, given: argparse.Namespace) -> float:
    """Print each stage's seconds, and the share of them that its matmuls need. Return the seconds of the whole job."""
    watch = Stopwatch()
    model = generate_checkpoint(folder / "timed", config)
    inventory = inventory_of(config)
    tokens = given.tokens or token_count(inventory, Settings())
    settings = {"bpw": 4.5, "tokens": tokens, "device": given.device, "precision": given.precision}
    start = time.monotonic()
    made = bitwright.quantize(model, folder / "output", reporter=watch, **settings).manifest
    total = time.monotonic() - start

    backend = Resources.of(given.device, None).backend.at(getattr(torch, made.precision))
    with backend.computing():
        rates = duration.measure_rates(backend)
    work = duration.first_stages(inventory, tokens, (0, 1, 1), backend, 0)
    work |= duration.size_stages(inventory, tokens, backend, 0, "standard")
    print(
        f"{name}, {inventory.layers} layers, {tokens:,} tokens; {rates.narrow / 1e12:.2f} TFLOP/s in {made.precision}"
    )
    for stage, seconds in watch.seconds.items():
        remark = ""
        if stage in work and work[stage].operations:
            remark = f"  matmuls need {replace(work[stage], elements=0, seconds=0).time(rates) / seconds:.0%} of it"
        print(f"  {stage:26}{seconds:8.1f} s{remark}")
    print(f"  {'In all':26}{total:8.1f} s", flush=True)
    return total


def count_launches(name: str, config: dict, memory: int) -> None:
    """Print the share of the weights that are rounded in launches large enough to fill an H100."""
    weights = Counter()
    for rows, columns in launches(config, memory):
        weights[rows] += rows * columns
    one, four = (
        sum(n for rows, n in weights.items() if rows >= 132 * 32 * warps) / weights.total() for warps in (1, 4)
    )
    print(f"{name}: {one:.1%} of the weights are in launches with a warp for each multiprocessor of an H100,", end=" ")
    print(f"and {four:.1%} with four", flush=True)


def narrowed(config: dict, divisor: int) -> dict:
    """Return a config with its widths and its heads divided by this. A width stays a whole number of groups."""
    widths = {key: -(-config[key] // (64 * divisor)) * 64 for key in config if key.endswith("_size")}
    return config | widths | {key: max(1, config[key] // divisor) for key in config if "heads" in key}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", help="a new folder; without one, launches are only counted")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--narrow", type=int, default=1, help="divide the widths by this, to try it on a CPU")
    parser.add_argument("--whole", action="store_true", help="time one whole model, and check nothing")
    given = parser.parse_args()
    if given.whole and not given.folder:
        parser.error("--whole needs a folder")
    if given.folder:
        given.folder.mkdir(parents=True)
    if given.whole:
        seconds = time_stages("Qwen3-8B", narrowed(SHAPES["Qwen3-8B"], given.narrow), given.folder, given)
        print(f"That is {seconds / AIM_SECONDS:.2f} of the aim of {AIM_SECONDS} s.")
        return
    for name, shape in SHAPES.items():
        count_launches(name, shape, 78 * 2**30)
        if given.folder:
            config = narrowed(shape, given.narrow)
            check(name, config, given.folder / name, given.device)
            time_stages(name, config | {"num_hidden_layers": given.layers}, given.folder / name, given)
            shutil.rmtree(given.folder / name)


if __name__ == "__main__":
    main()
