"""Time each stage of a first and of a second size, and set the first against the time of its matmuls alone."""

import argparse
import resource
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import bitwright
from bitwright.backend.resources import Resources
from bitwright.pipeline import estimate
from bitwright.pipeline.source import Source
from bitwright.progress import Advance


class Stopwatch(bitwright.Reporter):
    """A reporter that adds up the seconds of each stage."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()

    @contextmanager
    def stage(self, title: str, total: float) -> Iterator[Advance]:
        start = time.monotonic()
        yield lambda _: None
        self.seconds[title] += round(time.monotonic() - start, 2)


def with_random_weights(model: str, folder: Path) -> Path:
    """Save a model's config and tokenizer with random weights, and return the folder."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model), dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path, help="a new folder, for the outputs and their work folder")
    parser.add_argument("--calibration", required=True)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--bpw", type=float, nargs="+", default=[4.5, 3.5])
    parser.add_argument("--effort", default="standard", choices=("standard", "max"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--random", action="store_true", help="take only the model's config and tokenizer")
    given = parser.parse_args()
    given.folder.mkdir(parents=True)
    model = with_random_weights(given.model, given.folder / "source") if given.random else given.model
    settings = {name: getattr(given, name) for name in ("calibration", "tokens", "effort", "device", "precision")}

    source = Source(model, bitwright.Reporter(), Resources.of(given.device, None))
    backend = source.resources.backend
    with backend.computing():
        rate = max(estimate.matmul_rate(backend) for _ in range(10))  # the first may run cold
    operations = sum(estimate.operations(source.inventory, given.tokens))
    print(f"{operations:.2e} operations at {rate / 1e9:.0f} GFLOP/s: a floor of {operations / rate:.1f} s", flush=True)
    for bpw in given.bpw:
        watch, start, output = Stopwatch(), time.monotonic(), given.folder / f"bpw-{bpw}"
        bitwright.quantize(model, output, bpw=bpw, work_dir=given.folder / "work", reporter=watch, **settings)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print(f"{bpw} bpw: {time.monotonic() - start:.0f} s, {peak:.1f} GB so far; {dict(watch.seconds)}", flush=True)


if __name__ == "__main__":
    main()
