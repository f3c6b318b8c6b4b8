"""Where tasks run: in this process, or on a Ray cluster with shared storage."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from bitwright.backend.matmul import fast_matmul
from bitwright.backend.memory import release_memory
from bitwright.backend.threads import overlapped, threads_per_item
from bitwright.errors import BitwrightError

#: Takes what all tasks share, and one task. It leaves its result on disk.
Work = Callable[[Any, Any], None]

RETRIES = 5  # of a task whose worker died

_CONNECT_SECONDS = 10
_TASKS_AHEAD = 64  # so that a long task holds up no others
_received: dict[str, Any] = {}


class Workers:
    def run(self, work: Work, context: Any, tasks: Sequence[Any], done: Callable[[Any], None]) -> None:
        """`done` hears of each task once its result is on disk."""
        with overlapped(work, ((context, task) for task in tasks), _TASKS_AHEAD) as results:
            for task, _ in zip(tasks, results, strict=True):
                release_memory()
                done(task)

    def check_sees(self, *folders: Path) -> None:
        """Refuse workers that cannot see these folders."""


class _RayWorkers(Workers):
    def __init__(self, ray: Any, device: torch.device) -> None:
        self._ray, self._threads = ray, threads_per_item()
        self._context: Any = None
        self._shared: list[Any] = []
        needs = "GPU" if device.type == "cuda" else "CPU"
        self._nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get(needs)]
        if not self._nodes:
            raise BitwrightError(f"The Ray cluster has no {needs}. Add a node that has one, or name another --device.")
        cpus = min(self._threads, *(int(node["Resources"].get("CPU", 0)) for node in self._nodes))
        self._remote = ray.remote(num_cpus=cpus, num_gpus=int(needs == "GPU"), max_retries=RETRIES)(_run_remotely)

    def run(self, work: Work, context: Any, tasks: Sequence[Any], done: Callable[[Any], None]) -> None:
        if context is not self._context:
            # In a list, so that Ray does not unpack it again for every task.
            self._context, self._shared = context, [self._ray.put(context)]
        pending = {self._remote.remote(work, self._shared, task, self._threads): task for task in tasks}
        try:
            while pending:
                (finished,), _ = self._ray.wait(list(pending))
                self._ray.get(finished)
                done(pending.pop(finished))
        except self._ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), BitwrightError | OSError):
                raise cause from error
            raise BitwrightError(
                f"A Ray task failed: {str(error).strip().splitlines()[-1]} Mend the cluster; the same command "
                "continues."
            ) from error
        finally:
            for unfinished in pending:
                self._ray.cancel(unfinished)

    def check_sees(self, *folders: Path) -> None:
        strategy = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        for node in self._nodes:
            probe = self._ray.remote(num_cpus=0, scheduling_strategy=strategy(node["NodeID"], soft=False))
            for folder in folders:
                if not self._ray.get(probe(lambda path: os.path.isdir(path)).remote(str(folder.absolute()))):  # noqa: PTH112
                    raise BitwrightError(
                        f"The Ray node {node['NodeManagerAddress']} cannot see {folder}. "
                        "Put the model and --work-dir on storage that every node mounts at the same path."
                    )


@contextmanager
def open_workers(address: str | None, device: torch.device) -> Iterator[Workers]:
    if address is None:
        yield Workers()
        return
    _prepare(address)
    try:
        import ray
    except ImportError as error:
        raise BitwrightError(
            "--ray needs Ray. Install Bitwright with its `ray` extra, or `pip install ray`."
        ) from error
    joined = ray.is_initialized()
    if not joined:
        own: dict[str, Any] = {"include_dashboard": False} if address == "local" else {}
        try:
            ray.init(address, logging_level="ERROR", log_to_driver=False, **own)
        except (ConnectionError, ValueError) as error:
            raise _unreachable(address) from error
    try:
        yield _RayWorkers(ray, device)
    finally:
        if not joined:
            ray.shutdown()


def _prepare(address: str) -> None:
    """Ray reads these settings as it is imported, and would try a dead address for many minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == "local" or host in ("127.0.0.1", "localhost"):
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this keeps Ray on loopback
    try:
        if address not in ("local", "auto"):
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise _unreachable(address) from error


def _unreachable(address: str) -> BitwrightError:
    return BitwrightError(f"Cannot reach a Ray cluster at {address}. Give its HOST:PORT, or use --ray local.")


def _run_remotely(work: Work, shared: list[Any], task: Any, threads: int) -> None:
    """With as many threads as the driver would give it, since that decides the order of sums."""
    import ray

    key = shared[0].hex()
    if key not in _received:
        _received.clear()
        _received[key] = ray.get(shared[0])
    torch.set_num_threads(threads)
    with fast_matmul():
        work(_received[key], task)
    release_memory(0)
