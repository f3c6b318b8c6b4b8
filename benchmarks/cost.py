"""Set the processor time and the KL of a GGUF job beside those of llama.cpp's own tools, and print the table.

The first size is held against llama.cpp's converter, importance matrix and quantizer together. Each further size is
made from the same measurements, and held against the quantizer alone. Finished steps are kept in the folder, so the
same command resumes.
"""

import argparse
import json
import os
import re
import shutil
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from peers.running import timed

CONTEXT = 512
SCORED_CHUNKS = 8


class Comparison:
    """The steps of both tools on one model. Each returns its record from `timed`."""

    def __init__(self, given: argparse.Namespace) -> None:
        self.given = given
        self.folder: Path = given.folder
        self.source = given.model
        if not Path(self.source).is_dir():
            self.source = snapshot_download(given.model, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.model"])

    def convert(self) -> dict[str, float]:
        converter = self.given.llama_cpp / "convert_hf_to_gguf.py"
        output = self.folder / "float.gguf"
        return timed([sys.executable, converter, self.source, "--outtype", "bf16", "--outfile", output], output)

    def importance_matrix(self) -> dict[str, float]:
        output = self.folder / "imatrix.gguf"
        options = ["-f", self.given.calibration, "--chunks", self.given.tokens // CONTEXT, "--no-ppl", "-o", output]
        record = timed(self._run("imatrix", self.folder / "float.gguf", *options), output)
        chunks = int(re.findall(r"computing over (\d+) chunks", Path(f"{output}.log").read_text())[0])
        if chunks * CONTEXT < self.given.tokens:
            raise SystemExit(f"{self.given.calibration} has fewer than {self.given.tokens} tokens. Give a longer text.")
        return record

    def quantize(self, size: str) -> dict[str, float]:
        output = self.folder / f"llama.cpp-{size}.gguf"
        files = [self.folder / "imatrix.gguf", self.folder / "float.gguf", output]
        return timed([self._program("quantize"), "--imatrix", *files, size, self.given.threads], output)

    def bitwright(self, size: str) -> dict[str, float]:
        """Run a job. The first starts from nothing, since a part of one would be timed too low."""
        output = self.folder / f"bitwright-{size}"
        work = self.folder / "work"
        if not Path(f"{output}.json").exists():
            stale = [work] if size == self.given.like[0] else list(work.glob("rounded-*"))
            for folder in stale:
                shutil.rmtree(folder, ignore_errors=True)
        settings = {"to": "gguf", "like": size, "tokens": self.given.tokens, "device": "cpu", "work_dir": str(work)}
        job = Path(__file__).with_name("speed.py")
        return timed([sys.executable, job, self.source, output, "--settings", json.dumps(settings)], output)

    def kl(self, file: Path, text: Path) -> float:
        """Return the KL of a file from the float GGUF, by `llama-perplexity`."""
        base = self.folder / f"{text.stem}.logits"
        options = ["-f", text, "--chunks", SCORED_CHUNKS, "--kl-divergence-base", base]
        timed(self._run("perplexity", self.folder / "float.gguf", *options), base)
        scored = file.with_name(f"{file.name}.{text.stem}")
        timed(self._run("perplexity", file, *options, "--kl-divergence"), scored)
        return float(re.findall(r"Mean +KLD: +([\d.]+)", Path(f"{scored}.log").read_text())[0])

    def _run(self, program: str, model: Path, *options: object) -> list[object]:
        return [self._program(program), "-m", model, "-c", CONTEXT, "-t", self.given.threads, *options]

    def _program(self, name: str) -> Path:
        return self.given.llama_cpp / "build/bin" / f"llama-{name}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path, help="for both tools' files")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="a checkout with a native build in build/")
    parser.add_argument("--calibration", type=Path, required=True, help="for llama.cpp; Bitwright uses its default")
    parser.add_argument("--text", type=Path, action="append", default=[], help="to score both on; may be repeated")
    parser.add_argument("--like", nargs="+", default=["Q4_K_M", "IQ2_M"])
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--threads", type=int, default=1, help="waiting threads would add to the processor time")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = str(given.threads)

    comparison = Comparison(given)
    preparing = [comparison.convert()["cpu"], comparison.importance_matrix()["cpu"]]
    theirs = [comparison.quantize(size)["cpu"] for size in given.like]
    print(f"llama.cpp: converting {preparing[0]:.0f} s, the importance matrix {preparing[1]:.0f} s", flush=True)
    theirs[0] += sum(preparing)
    ours = [comparison.bitwright(size) for size in given.like]

    titles = ["Size", "Processor seconds", "Ratio", *(f"KL, {text.stem}" for text in given.text), "Our peak memory"]
    rows = [titles, ["---"] * len(titles)]
    for size, peer, record in zip(given.like, theirs, ours, strict=True):
        files = given.folder / f"llama.cpp-{size}.gguf", given.folder / f"bitwright-{size}/model.gguf"
        kls = [" / ".join(f"{comparison.kl(file, text):.4f}" for file in files) for text in given.text]
        times = f"{peer:.0f} / {record['cpu']:.0f}", f"{record['cpu'] / peer:.2f}"
        rows.append([size, *times, *kls, f"{record['peak'] / 1e9:.1f} GB"])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))
    print("Each cell is llama.cpp / Bitwright. Our stages:")
    for size in given.like:
        print((given.folder / f"bitwright-{size}.log").read_text())


if __name__ == "__main__":
    main()
