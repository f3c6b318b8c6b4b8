"""Ollama's server, on loopback."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from local_server import free_port, serving

OLLAMA = shutil.which("ollama", path=f"{Path(sys.prefix, 'ollama/bin')}{os.pathsep}{os.environ['PATH']}")


@contextmanager
def ollama_server(home):
    """A server of our own, on loopback. Gives a function that creates a model, and one that posts a request."""
    if not OLLAMA:
        pytest.skip("Ollama is not installed")
    host = f"127.0.0.1:{free_port()}"
    environment = {"HOME": str(home), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}

    def create(name, file):
        subprocess.run([OLLAMA, "create", name, "-f", file], env=environment, capture_output=True, check=True)

    with serving([OLLAMA, "serve"], f"http://{host}/api", "version", environment) as post:
        yield create, post
