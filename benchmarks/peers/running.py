"""Timed runs whose results are kept, and the environments that they run in."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path


class RunFailedError(Exception):
    pass


def environment(folder: Path, requirements: Sequence[str]) -> Path:
    """Make a virtual environment and return its Python. It borrows this one's packages where their versions do."""
    python = folder / "bin/python"
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        pinned = f"torch=={version('torch').partition('+')[0]}"
        if subprocess.run([python, "-m", "pip", "install", "-q", "--no-compile", pinned, *requirements]).returncode:
            raise RunFailedError(f"{' '.join(requirements)} did not install")
        (folder / "ready").touch()
    return python


def timed(command: Sequence[object], output: Path) -> dict[str, float]:
    """Run a command that makes the file or folder `output`, unless it has been run.

    Returns:
        Its "seconds" on the clock, its processor seconds as "cpu", and its "peak" bytes.
    """
    record, log = Path(f"{output}.json"), Path(f"{output}.log")
    if not record.exists():
        print(f"Running {output.name}", file=sys.stderr, flush=True)
        shutil.rmtree(output, ignore_errors=True)
        with log.open("w") as lines:
            start, process = time.monotonic(), subprocess.Popen(list(map(str, command)), stdout=lines, stderr=lines)
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RunFailedError(f"see {log}")
        figures = {"seconds": time.monotonic() - start, "cpu": usage.ru_utime + usage.ru_stime}
        record.write_text(json.dumps(figures | {"peak": usage.ru_maxrss * 1024}))
    return json.loads(record.read_text())
