"""What torch reads from the environment as it starts."""

import os
import subprocess
import sys

import pytest

from bitwright.backend.startup import TORCH_ENVIRONMENT

pytestmark = [pytest.mark.system, pytest.mark.skipif(sys.platform != "linux", reason="it reads GNU OpenMP's report")]

COMMAND = """
import os, sys
from bitwright.cli.main import main
try:
    main()
finally:
    assert "torch" in sys.modules
    print("LEFT", os.environ.get("OMP_WAIT_POLICY"), os.environ.get("THP_MEM_ALLOC_ENABLE"))
"""


@pytest.mark.parametrize(
    ("arguments", "given", "spins"),
    [
        ("quantize ./absent -o out --bits 4", None, "'0'"),
        ("plan ./absent --bits 4", None, "'0'"),
        ("compare ./absent ./absent", None, "'0'"),
        ("generate ./absent --prompt hello", None, "'0'"),
        ("convert ./absent -o out --to mlx", "ACTIVE", "'30000000000'"),
    ],
)
def test_threads_sleep_while_they_wait_unless_the_user_says_otherwise(arguments, given, spins, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name not in TORCH_ENVIRONMENT}
    environment |= {"OMP_DISPLAY_ENV": "VERBOSE"} | ({"OMP_WAIT_POLICY": given} if given else {})
    done = subprocess.run(
        [sys.executable, "-c", COMMAND, *arguments.split()],
        env=environment,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert f"GOMP_SPINCOUNT = {spins}" in done.stderr
    assert f"LEFT {given} None" in done.stdout
