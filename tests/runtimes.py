"""llama.cpp's server and Ollama's, on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest

OLLAMA = shutil.which("ollama", path=f"{Path(sys.prefix, 'ollama/bin')}{os.pathsep}{os.environ['PATH']}")


@contextmanager
def llama_server(file, *flags):
    """Serve a file on loopback, and give a function that posts a request."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def post(path, **body):
        request = Request(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode() if body else None)
        with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
            return json.load(response)

    command = ["llama-server", "-m", file, "--host", "127.0.0.1", "--port", str(port), "-t", "1", "--offline", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    post("health")
                    break
                time.sleep(0.1)
            yield post
        finally:
            server.terminate()


@contextmanager
def ollama_server(home):
    """A server of our own, on loopback. Gives a function that creates a model, and one that posts a request."""
    if not OLLAMA:
        pytest.skip("Ollama is not installed")
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {"HOME": str(home), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}

    def create(name, file):
        subprocess.run([OLLAMA, "create", name, "-f", file], env=environment, capture_output=True, check=True)

    def post(path, **body):
        request = Request(f"http://{host}/api/{path}", json.dumps(body).encode() if body else None)
        with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
            return json.load(response)

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([OLLAMA, "serve"], env=environment, **quiet) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    post("version")
                    break
                time.sleep(0.1)
            yield create, post
        finally:
            server.terminate()
