"""Run a runtime's server on loopback, and post requests to it."""

import json
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

#: From a path and the fields of a JSON body to the server's answer.
Post = Callable[..., Any]


def free_port() -> int:
    """Return a port on loopback that nothing listens on."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])


@contextmanager
def serving(
    command: Sequence[str | Path],
    url: str,
    ready_path: str,
    environment: Mapping[str, str] | None = None,
    timeout: float | None = 120,
) -> Iterator[Post]:
    """Start a server, wait until `ready_path` under its `url` answers, and yield a function that posts a request."""

    def post(path: str, **body: Any) -> Any:
        request = Request(f"{url}/{path}", json.dumps(body).encode() if body else None)
        with build_opener(ProxyHandler({})).open(request, timeout=timeout) as response:
            return json.load(response)

    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    post(ready_path)
                    break
                time.sleep(0.1)
            yield post
        finally:
            server.terminate()


def llama_server(
    file: Path, *flags: str, program: str | Path = "llama-server", timeout: float | None = 120
) -> AbstractContextManager[Post]:
    """Serve a GGUF file in llama-server, on one thread."""
    port = free_port()
    command = [program, "-m", file, "--host", "127.0.0.1", "--port", str(port), "-t", "1", "--offline", *flags]
    return serving(command, f"http://127.0.0.1:{port}", "health", timeout=timeout)
