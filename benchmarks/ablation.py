"""Leave out one step at a time, at the same size and from the same measurements, and score each result.

Finished runs are kept in the folder.
"""

import argparse
import math
from pathlib import Path

import bitwright
from bitwright.recipe import Recipe, current_recipe, varied_recipe

STANDARD = Recipe().standard
#: Changes to the recipe, none of which needs other measurements.
LEFT_OUT = {
    "Standard": {},
    "Without validation": {"validated_layers": 0},
    "Without the cut of massive channels": {"usual_quantile": 1.0},
    "Without trials": {"standard": STANDARD._replace(trials=0)},
    "Without descents": {"standard": STANDARD._replace(descents=0)},
    "Without feedback along rows": {"row_feedback": False},
    "Without any error feedback": {"least_ratio": math.inf},
}


def main() -> None:
    """Make each run that the folder lacks, and print a row of KLs for each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path, help="for the outputs and their work folder")
    parser.add_argument("--calibration", help="in place of the default text")
    parser.add_argument("--text", action="append", required=True)
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--bpw", type=float, default=4.5)
    parser.add_argument("--without-max", action="store_true", help="leave out the slow rows of max effort")
    given = parser.parse_args()

    common = {"calibration": given.calibration, "tokens": given.tokens, "work_dir": given.folder / "work"}
    plan = bitwright.plan(given.model, bpw=given.bpw, **common)
    priors = bitwright.plan(given.model, bpw=given.bpw, effort="quick")
    max_effort = {"bpw": given.bpw, "effort": "max", **common}
    # Each run is a change to the recipe, and the arguments of `quantize`.
    runs = {name: (changes, {"plan": plan, **common}) for name, changes in LEFT_OUT.items()}
    runs["With priors in place of prices"] = {}, {"plan": priors, **common}
    runs["Quick"] = {}, {"plan": priors}
    if not given.without_max:
        runs["Max"] = {}, max_effort
        runs["Max, without error correction"] = {"error_correction": False}, max_effort
        if given.bpw <= current_recipe().distillation_max_bpw:
            runs["Max, without distillation"] = {"distillation_max_bpw": 0}, max_effort

    folders = [given.folder / str(index) for index in range(len(runs))]
    for folder, (changes, settings) in zip(folders, runs.values(), strict=True):
        if folder.exists():
            continue
        with varied_recipe(**changes):
            bitwright.quantize(given.model, folder, **settings)
    columns = [bitwright.compare(given.model, folders, text=text).artifacts for text in given.text]
    for name, *scores in zip(runs, *columns, strict=True):
        print(f"| {name} | {' | '.join(f'{score.kl:.4f}' for score in scores)} |")


if __name__ == "__main__":
    main()
