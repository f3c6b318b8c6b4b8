"""Run Bitwright and its peers on the same calibration tokens, score the written files, and draw the result.

Finished runs are kept in the folder, so a second call only adds what is missing. llama.cpp's programs must be on PATH.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from running import RunFailedError, environment, timed

from bitwright.report.html.charts import Chart, Series
from bitwright.report.html.page import render_chart

HERE = Path(__file__).parent
BITWRIGHT = sys.executable, "-m", "bitwright"
MLX = "mlx-lm==0.32.2", "mlx[cpu]==0.32.5"


class Peer(NamedTuple):
    """Another tool's run: `job` names a function of jobs.py, which gets `setting`."""

    tool: str
    #: What it was asked for, with any setting that is below its default.
    label: str
    format: str
    job: str
    setting: str
    requirements: tuple[str, ...] = ()


PEERS = {
    "mlx-4": Peer("mlx-lm", "4 bits", "mlx", "mlx_lm", "", MLX),
    "mlx-mixed": Peer("mlx-lm", "`mixed_3_6`", "mlx", "mlx_lm", "mixed_3_6", MLX),
    "axquant": Peer("AXQuant", "prior plan, rounded by mlx-lm", "mlx", "axquant", "6", ("axquant==2.2.1", *MLX)),
    "jang": Peer("JANG", "`JANG_4M`", "jang", "jang", "JANG_4M", ("jang==2.5.50", *MLX)),
    "q4_k_m": Peer("llama.cpp", "Q4_K_M, importance matrix", "gguf", "llama_cpp", "Q4_K_M"),
    "iq4_xs": Peer("llama.cpp", "IQ4_XS, importance matrix", "gguf", "llama_cpp", "IQ4_XS"),
    "gptq": Peer("llm-compressor", "GPTQ 4/64", "compressed-tensors", "llm_compressor", "", ("llmcompressor==0.15.*",)),
    "gptqmodel": Peer("GPTQModel", "GPTQ 4/64", "autoround", "gptqmodel", "", ("gptqmodel==7.6.0",)),
    "autoround": Peer(
        "AutoRound",
        "4/64, 200 iterations at batch 1 (default 8)",
        "autoround",
        "auto_round",
        "200x1",
        ("auto-round==0.16.1",),
    ),
}


def ask(*arguments: object) -> Any:
    """Return the JSON of a Bitwright command. It runs apart, since a child's peak memory starts at its parent's."""
    command = [*BITWRIGHT, *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)


def run_pair(name: str, given: argparse.Namespace) -> dict[Path, dict[str, float]]:
    """Run a peer, and then Bitwright in that peer's format at no more bytes. Return each output's time and memory."""
    peer, folder = PEERS[name], given.folder
    python = environment(folder / f"env-{peer.job}", peer.requirements) if peer.requirements else sys.executable

    def job(kind: str, output: Path) -> dict[str, float]:
        inputs = folder / "inputs"
        return timed(
            [python, HERE / "jobs.py", kind, (inputs / "source").resolve(), inputs, output, peer.setting], output
        )

    first = job("imatrix", folder / "imatrix") if peer.format == "gguf" else {"seconds": 0, "peak": 0}
    theirs, ours = job(peer.job, folder / name), folder / f"{name}-{given.effort}"
    theirs = {"seconds": first["seconds"] + theirs["seconds"], "peak": max(first["peak"], theirs["peak"])}
    size = ["--to", peer.format, "--size", ask("inspect", folder / name)["bytes"], "--effort", given.effort]
    return {folder / name: theirs, ours: timed([*BITWRIGHT, "quantize", *common(given), *size, "-o", ours], ours)}


def common(given: argparse.Namespace) -> list[object]:
    """Return the arguments that all of Bitwright's runs share."""
    return [
        given.model,
        "--calibration",
        given.calibration,
        "--tokens",
        given.tokens,
        "--work-dir",
        given.folder / "work",
    ]


def scores(artifacts: list[Path], kind: str, text: str, given: argparse.Namespace) -> dict[Path, Any]:
    """Return each artifact's score on a text, and compute only those that are not saved yet."""
    kept = {artifact: Path(f"{artifact}.{kind}.json") for artifact in artifacts}
    if missing := [artifact for artifact, file in kept.items() if not file.exists()]:
        for score in ask("compare", given.model, *missing, "--text", text, "--windows", given.windows)["artifacts"]:
            kept[Path(score["artifact"])].write_text(json.dumps(score))
    return {artifact: json.loads(file.read_text()) for artifact, file in kept.items()}


def table(pairs: dict[str, dict[Path, Any]], scored: dict[str, dict[Path, Any]]) -> str:
    """Return the results as a Markdown table."""
    rows = [["Format", "Peer", "bpw", *(f"KL, {kind}" for kind in scored), "Seconds", "Peak GB"]]
    rows.append(["---"] * len(rows[0]))
    for name, pair in pairs.items():
        peer, first = PEERS[name], next(iter(scored.values()))
        figures = [
            [f"{first[path]['bpw']:.2f}" for path in pair],
            *([f"{by_path[path]['kl']:.3f}" for path in pair] for by_path in scored.values()),
            [f"{run['seconds']:.0f}" for run in pair.values()],
            [f"{run['peak'] / 1e9:.1f}" for run in pair.values()],
        ]
        rows.append([peer.format, f"{peer.tool}, {peer.label}", *(" / ".join(both) for both in figures)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def chart(pairs: dict[str, dict[Path, Any]], scored: dict[Path, Any], title: str) -> str:
    """Return an SVG chart of KL against size."""
    points: dict[str, list[tuple[float, float]]] = {"Bitwright, in each peer's format": []}
    for name, pair in pairs.items():
        for tool, path in zip((PEERS[name].tool, next(iter(points))), pair, strict=True):
            points.setdefault(tool, []).append((scored[path]["bpw"], scored[path]["kl"]))
    series = [Series(tool, tool_points, line=False, dots=True) for tool, tool_points in points.items()]
    return render_chart(Chart(title, "Bits per weight", "KL from the original", series, log=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=lambda text: Path(text).absolute(), help="for runs, results.md and results.svg")
    parser.add_argument("--calibration", required=True)
    parser.add_argument("--text", action="append", required=True, metavar="KIND=FILE", help="the first is charted")
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--effort", default="standard", choices=("standard", "max"))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    settings, stamp = (
        json.dumps([given.model, given.calibration, given.tokens, given.windows, given.text]),
        given.folder / "settings",
    )
    if stamp.read_text() != settings if stamp.exists() else any(given.folder.iterdir()):
        parser.error(f"{given.folder} holds other files, or runs with other settings. Name a new folder.")
    stamp.write_text(settings)

    inputs, measured = given.folder / "inputs", given.folder / "measured"
    timed([sys.executable, HERE / "inputs.py", given.model, given.calibration, given.tokens, inputs], inputs)
    shared, pairs = timed([*BITWRIGHT, "plan", *common(given), "--bpw", 8, "-o", measured], measured), {}
    for name in given.peers:
        try:
            pairs[name] = run_pair(name, given)
        except RunFailedError as error:
            print(f"{name} is left out: {error}", file=sys.stderr)
    artifacts = [path for pair in pairs.values() for path in pair]
    scored = {kind: scores(artifacts, kind, text, given) for kind, text in (pair.split("=", 1) for pair in given.text)}
    kind, first = next(iter(scored.items()))
    note = (
        f"Each cell is peer / Bitwright. Bitwright's runs share one measurement, which took {shared['seconds']:.0f} "
        f"seconds more and {shared['peak'] / 1e9:.1f} GB."
    )
    (given.folder / "results.md").write_text(f"{table(pairs, scored)}\n{note}\n", encoding="utf-8")
    (given.folder / "results.svg").write_text(
        chart(pairs, first, f"{Path(given.model).name}, {kind}"), encoding="utf-8"
    )
    print((given.folder / "results.md").read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
