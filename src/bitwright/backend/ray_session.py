"""Connect this process to a Ray cluster, or start one that contacts no address but its own."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

from bitwright.errors import BitwrightError

_CONNECT_SECONDS = 10
_LOOPBACK_HOSTS = ("127.0.0.1", "localhost")
#: Environment variables that name a server for Ray's own processes. They are meant for the user's other clusters.
_OUTSIDE_SERVERS = (
    "RAY_REDIS_ADDRESS",
    "RAY_DASHBOARD_AGGREGATOR_AGENT_EVENTS_EXPORT_ADDR",
    "TPU_DEVICE_PLUGIN_ADDR",
)


@contextmanager
def ray_session(address: str) -> Iterator[Any]:
    """Yield the `ray` module, connected to the cluster at `address`, or to a new one if that is `local`.

    A connection that the caller's program has made already is used as it is, and stays open.
    """
    try:
        import ray
    except ImportError as error:
        raise BitwrightError(
            "--ray needs Ray. Install Bitwright with its `ray` extra, or `pip install ray`."
        ) from error
    if address == "auto" and os.environ.get("RAY_ADDRESS") == "local":
        address = "local"  # Ray would start a head for this too.
    if address not in ("local", "auto"):
        _check_listening(address)
    if ray.is_initialized():
        yield ray
        return
    try:
        if address == "local":
            _start_head(ray)
        else:
            _join(ray, address)
        yield ray
    finally:
        ray.shutdown()


@contextmanager
def isolated_startup() -> Iterator[None]:
    """Keep the Ray nodes that are started within this from contacting any address outside this machine.

    Even without a dashboard and with usage statistics off, a head starts the dashboard's server for the sake of its
    statistics module, which asks Azure's, Google's and Amazon's metadata addresses which cloud it is on. Ray has no
    setting against that, and nothing that we use needs the server, so it is not started. Ray also asks Google's
    metadata address about any device that looks like a TPU, so none is looked for.
    """
    with (
        _on_loopback(),
        patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"),
        patch("ray._private.node.Node.start_api_server"),
        patch("ray._private.accelerators.TPUAcceleratorManager.get_current_node_num_accelerators", return_value=0),
    ):
        for name in _OUTSIDE_SERVERS:
            os.environ.pop(name, None)
        yield


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Make Ray take loopback as this node's address, which it otherwise finds by connecting a socket to 8.8.8.8.

    Despite its name the variable holds on every system. It reaches the processes that Ray starts, while this process
    read it into the constant when it imported Ray.
    """
    with (
        patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
    ):
        yield


def _start_head(ray: Any) -> None:
    try:
        with isolated_startup():
            ray.init("local", include_dashboard=False, logging_level="ERROR", log_to_driver=False)
    except Exception as error:  # Ray raises a bare Exception for several causes
        raise BitwrightError(
            f"Ray cannot start a cluster on this machine: {_cause(error)}. "
            "Leave --ray out, since this machine's GPUs are all used without it."
        ) from error


def _join(ray: Any, address: str) -> None:
    host, _ = _host_and_port(address)
    try:
        with _on_loopback() if host in _LOOPBACK_HOSTS else nullcontext():
            ray.init(address, logging_level="ERROR", log_to_driver=False)
    except Exception as error:  # Ray raises a bare Exception for several causes
        raise BitwrightError(
            f"Cannot join the Ray cluster at {address}: {_cause(error)}. "
            "Give its HOST:PORT and use its versions of Ray and Python and its token, or use --ray local."
        ) from error


def _check_listening(address: str) -> None:
    """Refuse an address where nothing listens, which Ray would try for many minutes."""
    host, port = _host_and_port(address)
    try:
        socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise BitwrightError(
            f"Cannot reach a Ray cluster at {address}. Give its HOST:PORT, or use --ray local."
        ) from error


def _host_and_port(address: str) -> tuple[str, str]:
    host, _, port = address.removeprefix("ray://").rpartition(":")
    return host.strip("[]"), port


def _cause(error: BaseException) -> str:
    """Return Ray's message on one line. Where Ray wraps an error in a general one, the inner one names the cause."""
    one_line = " ".join(str(error.__cause__ or error).split())
    return one_line[:500].rstrip(".") or type(error).__name__
