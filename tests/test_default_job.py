"""The README's first command, in a process of its own, where no fixture can patch it."""

import os
import subprocess
import sys

import tiny
from loaders import mlx_logits
from running import logits

import bitwright

STAGES = ("Writing calibration text", "Measuring", "Pricing", "Rounding", "Comparing")


def test_a_job_with_every_default_passes_and_loads_in_mlx_lm(dense, out):
    environment = {name: value for name, value in os.environ.items() if name != "MLX_DISABLE_COMPILE"}
    command = [sys.executable, "-m", "bitwright", "quantize", dense, "--bpw", "5", "-o", out]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert [stage for stage in STAGES if stage not in done.stderr] == []
    assert "not tried" not in done.stderr

    manifest = bitwright.load_manifest(out)
    assert manifest.passed
    assert (manifest.format, manifest.effort, manifest.calibration.kind) == ("mlx", "standard", "self-written")
    assert 0.99 * 5 < manifest.bpw <= 5
    (score,) = manifest.comparison.artifacts
    assert 0 < score.kl < score.plain_rounding.kl

    assert [path.name for path in out.parent.iterdir()] == ["out"]
    assert (out / "README.md").is_file()
    assert (out / "bitwright_report.html").is_file()
    assert tiny.distance(mlx_logits(out), logits(out)) < 1e-4
