"""Leave out one step at a time, at the same size and from the same measurements, and score each result.

Finished runs are kept in the folder.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import bitwright
from bitwright.measure.measurements import Measurements
from bitwright.pipeline import output, stages
from bitwright.round.rounding import EFFORTS
from bitwright.solver import hessian

DESCENTS, TRIALS = EFFORTS["standard"]
LEFT_OUT = {
    "Standard": nullcontext(),
    "Without trials": patch.dict(EFFORTS, standard=(DESCENTS, 0)),
    "Without descents": patch.dict(EFFORTS, standard=(0, TRIALS)),
    "Without feedback along rows": patch.object(Measurements, "directions", lambda *_: []),
    "Without any error feedback": patch.object(hessian, "NARROW_SHRINKAGE", 1.0),
    "Without the least shrinkage": patch.object(hessian, "NARROW_SHRINKAGE", 0.0),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path, help="for the outputs and their work folder")
    parser.add_argument("--calibration", required=True)
    parser.add_argument("--text", action="append", required=True)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--bpw", type=float, default=4.5)
    given = parser.parse_args()
    common = {"calibration": given.calibration, "tokens": given.tokens, "work_dir": given.folder / "work"}
    plan = bitwright.plan(given.model, bpw=given.bpw, **common)
    priors = bitwright.plan(given.model, bpw=given.bpw, effort="quick")
    runs = {name: (change, {"plan": plan, **common}) for name, change in LEFT_OUT.items()}
    runs["With priors in place of prices"] = nullcontext(), {"plan": priors, **common}
    runs["Quick"] = nullcontext(), {"plan": priors}
    most = {"bpw": given.bpw, "effort": "max", **common}
    runs["Max"] = nullcontext(), most
    runs["Max, without shifts"] = patch.object(stages, "round_in_order", lambda *_: None), most
    folders = [given.folder / str(index) for index in range(len(runs))]
    for folder, (change, settings) in zip(folders, runs.values(), strict=True):
        if folder.exists():
            continue
        with change, patch.object(output, "_closing_comparison", lambda *_: None):
            bitwright.quantize(given.model, folder, **settings)
    columns = [bitwright.compare(given.model, folders, text=text).artifacts for text in given.text]
    for name, *scores in zip(runs, *columns, strict=True):
        print(f"| {name} | {' | '.join(f'{score.kl:.4f}' for score in scores)} |")


if __name__ == "__main__":
    main()
