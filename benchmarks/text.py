"""Time and peak memory of a generated model of Qwen3-8B's shape, as it writes a few windows of its own text."""

import argparse
import resource
import time
from pathlib import Path

from shapes import SHAPES

import bitwright
from bitwright.backend.resources import Resources
from bitwright.formats.mlx.format import Mlx
from bitwright.formats.options import Options
from bitwright.model.tiny import generate_checkpoint
from bitwright.pipeline.job import open_job
from bitwright.pipeline.request import Settings
from bitwright.pipeline.source import Source


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, with room for 17 GB")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--max-memory", default="12GB")
    parser.add_argument("--device", default="cpu")
    given, reporter = parser.parse_args(), bitwright.Reporter()
    model = generate_checkpoint(given.folder / "source", SHAPES["Qwen3-8B"])
    source, start = Source(model, reporter, Resources.of(given.device, given.max_memory)), time.monotonic()
    with open_job(
        source, Mlx(source.inventory, Options()), Settings(tokens=given.tokens), given.folder, None, reporter
    ) as job:
        record = job.calibrate().record
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{record.tokens:,} {record.kind} tokens: {time.monotonic() - start:.0f} s, peak {peak:.1f} GB")


if __name__ == "__main__":
    main()
