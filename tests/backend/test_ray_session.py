"""What a Ray head that we start contacts, and what is said when a cluster cannot be joined."""

import os
import re
import shutil
import socket
import sys

import pytest
from loopback import run_isolated

from bitwright import BitwrightError
from bitwright.backend import ray_session

ray = pytest.importorskip("ray")

# The caller has imported Ray already, and the machine has a device file that Ray takes for a TPU.
SESSION = """
import glob, os, psutil, ray
from bitwright.backend.ray_session import ray_session

find = glob.glob
glob.glob = lambda pattern, **options: ["/dev/accel0"] if pattern == "/dev/accel*" else find(pattern, **options)
before = dict(os.environ)
with ray_session("auto"):
    assert ray.get(ray.remote(lambda: 6 * 7).remote()) == 42
    assert "TPU" not in ray.cluster_resources()
    commands = [" ".join(child.cmdline()) for child in psutil.Process().children()]
    assert not any("dashboard.py" in command for command in commands)
assert not ray.is_initialized() and ray._private.ray_constants.ENABLE_RAY_CLUSTER
assert {name: os.environ[name] for name in before} == before
"""


@pytest.mark.system
@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
def test_a_local_head_contacts_only_loopback_whatever_the_environment_says(tmp_path):
    settings = {
        "RAY_ADDRESS": "local",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
        "RAY_USAGE_STATS_ENABLED": "1",
        "RAY_REDIS_ADDRESS": "127.0.0.1:1",
    }
    if run_isolated("strace", "-o", os.devnull, "true").returncode:
        pytest.skip("this system does not allow tracing")
    trace = tmp_path / "trace"
    strace = ("strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-s", 0, "-o", trace)
    done = run_isolated(*strace, sys.executable, "-c", SESSION, env=os.environ | settings, timeout=300)
    assert done.returncode == 0, done.stderr
    contacted = re.findall(r'sin6?_port=htons\((\d+)\)[^"]*"([^"]+)"', trace.read_text())
    assert contacted
    assert {host for _, host in contacted} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not {port for port, _ in contacted} & {"1", "53"}  # a name server on loopback would pass a query on


def wrapped(cause):
    error = ConnectionError("Failed to connect to Ray cluster")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "quoted"),
    [
        (RuntimeError("Version mismatch: The cluster was started with:\n    Ray: 2.9.0\n"), "with: Ray: 2.9.0. "),
        (ConnectionError("The token is not valid."), ": The token is not valid. "),
        (wrapped(RuntimeError("No node has this address")), ": No node has this address. "),
    ],
)
def test_why_a_cluster_cannot_be_joined_is_quoted(error, quoted, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(ray, "init", fail)
    with socket.create_server(("127.0.0.1", 0)) as listening, pytest.raises(BitwrightError) as refusal:
        ray_session.ray_session(f"127.0.0.1:{listening.getsockname()[1]}").__enter__()
    assert "Cannot join the Ray cluster" in str(refusal.value)
    assert quoted in str(refusal.value)
