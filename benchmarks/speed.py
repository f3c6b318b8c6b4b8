"""Run one job, and print the time of each stage. With --estimate, the preview's time and memory stand beside it."""

import argparse
import json
import resource
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import bitwright
from bitwright.progress import Advance


def processor_seconds() -> float:
    """Return the user and system time of this process and of its finished children."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


class Stopwatch(bitwright.Reporter):
    """A reporter that adds up the seconds of each stage, on the clock and on the processor."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self.processor: Counter[str] = Counter()

    @contextmanager
    def stage(self, title: str, total: float) -> Iterator[Advance]:
        start = time.monotonic()
        used = processor_seconds()
        yield lambda _: None
        self.seconds[title] += time.monotonic() - start
        self.processor[title] += processor_seconds() - used


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output", type=Path, help="a new folder")
    parser.add_argument("--settings", type=json.loads, default={"bpw": 4.5}, help="arguments of quantize, as JSON")
    parser.add_argument("--estimate", action="store_true")
    given = parser.parse_args()

    watch = Stopwatch()
    start = time.monotonic()
    result = bitwright.quantize(given.model, given.output, reporter=watch, **given.settings)
    seconds = time.monotonic() - start
    processor = processor_seconds()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    print("| Stage | Seconds | Processor seconds |\n| --- | --- | --- |")
    for title, taken in watch.seconds.items():
        print(f"| {title} | {taken:.1f} | {watch.processor[title]:.1f} |")
    print(f"| All, with starting up | {seconds:.1f} | {processor:.1f} |")
    print(f"Peak memory {peak / 1e9:.2f} GB; closing KL {result.comparison.artifacts[0].kl:.4f}")
    if given.estimate:
        settings = given.settings | {"effort": "quick", "work_dir": None}
        estimate = bitwright.plan(given.model, reporter=Stopwatch(), **settings).estimate
        print(f"The preview says {estimate.seconds} s and {estimate.memory_bytes / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
