"""Time, memory and traffic of auditing and planning a sparse checkpoint of GLM-5.2's shape, served on loopback."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from serving import serve

DELAY_SECONDS = 0.05
COMMANDS = (["audit"], ["inspect"], ["plan", "--to", "autoround", "--bpw", "4.6", "--effort", "quick"])


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "glm")
        # Made in another process, since a child's peak memory starts at its parent's.
        script = f"import pathlib, sparse; sparse.glm_5_2(pathlib.Path({str(folder)!r}))"
        subprocess.run([sys.executable, "-c", script], cwd=sys.path[0], check=True)
        for name, *options in COMMANDS:
            with serve(folder, delay=DELAY_SECONDS) as server:
                start = time.monotonic()
                process = subprocess.Popen([sys.executable, "-m", "bitwright", name, server.url, *options])
                usage = os.wait4(process.pid, 0)[2]
            seconds, peak = time.monotonic() - start, usage.ru_maxrss * 1024 / 1e6
            print(f"{name}: {seconds:.1f} s, peak {peak:.0f} MB, {server.sent / 1e6:.1f} MB sent\n", flush=True)


if __name__ == "__main__":
    main()
