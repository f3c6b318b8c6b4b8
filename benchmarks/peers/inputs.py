"""Write the windows that Bitwright calibrates on, for the peers: `python inputs.py SOURCE TEXT TOKENS OUTPUT`."""

import json
import sys
from pathlib import Path

import bitwright
from bitwright.backend.resources import Resources
from bitwright.pipeline.calibration import Calibrator
from bitwright.pipeline.request import Settings
from bitwright.pipeline.source import Source

if __name__ == "__main__":
    model, text, tokens, output = sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4])
    output.mkdir()
    source = Source(model, bitwright.Reporter(), Resources.of("cpu", None))
    calibrator = Calibrator(source, Settings(sources=(text,), tokens=tokens), output, bitwright.Reporter())
    windows = calibrator.calibrate().windows.calibration.tolist()
    (output / "tokens.json").write_text(json.dumps(windows))
    (output / "tokens.txt").write_text("".join(map(source.tokenizer.backend.decode, windows)), encoding="utf-8")
    (output / "source").symlink_to(Path(source.local.checkpoint.store.locate("")).absolute())
    bitwright.quantize(model, output / "float", to="gguf", bits="float", effort="quick")
