"""Run tests in a network namespace that has only loopback, so that nothing they start can reach another machine."""

import os
import shutil
import subprocess
import sys
from functools import cache
from xml.etree import ElementTree

import psutil
import pytest

_RAISE_LOOPBACK = ("sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"', "sh")
#: Root can make a network namespace directly. Other users need a user namespace around it.
_WAYS = (("unshare", "--net"), ("unshare", "--map-root-user", "--net"))


def is_isolated():
    """Return whether loopback is the only network interface that is up for this process."""
    return [name for name, interface in psutil.net_if_stats().items() if interface.isup] == ["lo"]


@cache
def _working_prefix():
    for way in _WAYS if shutil.which("unshare") else ():
        if subprocess.run([*way, *_RAISE_LOOPBACK, "true"], capture_output=True).returncode == 0:
            return (*way, *_RAISE_LOOPBACK)
    return None


def run_isolated(*command, **options):
    """Run a command with only loopback, and return its result. Skip the test where that cannot be arranged."""
    prefix = () if is_isolated() else _working_prefix()
    if prefix is None:
        pytest.skip("no network namespace can be made: that needs Linux, unshare, ip, and root or user namespaces")
    return subprocess.run([*prefix, *map(str, command)], capture_output=True, text=True, **options)


def loopback_only(test):
    """Decorate a test without parameters, so that it runs in a second pytest process that has only loopback."""
    if is_isolated():
        return test

    def run_in_namespace(request, tmp_path):
        assert "IN_NETWORK_NAMESPACE" not in os.environ, "the new namespace has more than loopback"
        report = tmp_path / "report.xml"
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        done = run_isolated(
            *(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{request.path}::{test.__name__}"),
            *(f"--basetemp={tmp_path / 'inner'}", f"--junitxml={report}"),
            env=environment | {"IN_NETWORK_NAMESPACE": "1"},
        )
        assert done.returncode == 0, done.stdout + done.stderr
        if (skipped := ElementTree.parse(report).find(".//skipped")) is not None:
            pytest.skip(skipped.get("message"))

    return run_in_namespace
