"""The schemes for GPUs, beside llm-compressor's recipes for each, on the same calibration tokens.

python benchmarks/peers/serving.py SOURCE FOLDER --calibration wiki.valid.raw --text prose=wiki.test.raw

Finished runs are kept in the folder, so a second call only adds what is missing.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from running import environment, timed

HERE = Path(__file__).parent
#: Per scheme: Bitwright's options, and the recipes that `jobs.llm_compressor_preset` takes.
SCHEMES = {
    "nvfp4-weights": ("--bits nvfp4 --weights-only", ("NVFP4A16", "NVFP4A16+gptq", "NVFP4A16+imatrix+gptq")),
    "nvfp4": ("--bits nvfp4", ("NVFP4+smooth+imatrix+gptq",)),
    "fp8": ("--bits fp8", ("FP8_DYNAMIC", "FP8_DYNAMIC+gptq")),
    "int8": ("--bits int8", ("W8A8+smooth+gptq",)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("folder", type=lambda name: Path(name).absolute())
    parser.add_argument("--calibration", required=True)
    parser.add_argument("--tokens", type=int, default=32_768)
    parser.add_argument("--text", action="append", required=True, metavar="KIND=FILE")
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    given = parser.parse_args()
    folder, inputs, outputs = given.folder, given.folder / "inputs", []
    folder.mkdir(exist_ok=True)
    python = environment(folder / "env-llm_compressor", ["llmcompressor==0.15.*"])
    timed([sys.executable, HERE / "inputs.py", given.source, given.calibration, given.tokens, inputs], inputs)
    source = (inputs / "source").resolve()
    ours = [sys.executable, "-m", "bitwright", "quantize", source, "--to", "compressed-tensors"]
    ours += ["--calibration", given.calibration, "--tokens", given.tokens, "--work-dir", folder / "work"]
    for name in given.schemes:
        options, recipes = SCHEMES[name]
        outputs += [folder / f"bitwright-{name}", *(folder / recipe for recipe in recipes)]
        timed([*ours, *options.split(), "-o", folder / f"bitwright-{name}"], folder / f"bitwright-{name}")
        for recipe in recipes:
            job = [HERE / "jobs.py", "llm_compressor_preset", source, inputs, folder / recipe, recipe]
            timed([python, *job], folder / recipe)
    if unscored := [output for output in outputs if not Path(f"{output}.kl").exists()]:
        command = [sys.executable, HERE / "scoring.py", source, *unscored, *(f"--text={text}" for text in given.text)]
        for line in subprocess.check_output(command, text=True).splitlines():
            Path(f"{json.loads(line)['artifact']}.kl").write_text(line)
    for output in outputs:
        print(Path(f"{output}.kl").read_text())


if __name__ == "__main__":
    main()
