"""Quantize one model with several sets of options, and print a row of the docs' tables for each.

Finished runs are kept in the folder, and an unfinished one resumes. A run is timed as it happens, so one that
shares measurements with an earlier one is quicker.
"""

import argparse
import re
import shlex
import sys
from pathlib import Path

from running import timed

import bitwright


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path, help="for this model's outputs and their work folder")
    parser.add_argument("options", nargs="+", help="of one run of quantize, in quotes")
    parser.add_argument("--text", action="append", required=True)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    work, runs = given.folder / "work", {}
    for options in given.options:
        output = given.folder / ("run" + re.sub(r"\W+", "-", options))
        command = [sys.executable, "-m", "bitwright", "quantize", given.model, "-o", output, "--work-dir", work]
        runs[output] = timed([*command, *shlex.split(options)], output)
    columns = [bitwright.compare(given.model, list(runs), text=text, work_dir=work).artifacts for text in given.text]
    for options, run, *scores in zip(given.options, runs.values(), *columns, strict=True):
        figures = " | ".join(f"{score.kl:.4f}" for score in scores)
        cost = f"{run['seconds']:.0f} s | {run['peak'] / 1e9:.1f} GB"
        print(f"| `{options}` | {scores[0].bpw:.2f} | {figures} | {cost} |")


if __name__ == "__main__":
    main()
