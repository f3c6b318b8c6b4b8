"""Drive a Ray cluster from the caller's side: start a long-lived actor for each GPU, and answer its file requests."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from bitwright.backend.node import ClusterNode, Failure, FileRequest
from bitwright.backend.ray_session import ray_session
from bitwright.backend.resources import Capacity, Resources
from bitwright.backend.threads import HELPERS, Threading
from bitwright.backend.workers import Progress, Result, Work, Worker, WorkerLostError, WorkerPool, pickle_for_worker
from bitwright.errors import BitwrightError
from bitwright.store.files import Store
from bitwright.store.mirror import Host

#: A task whose worker died is tried again this many times.
RETRIES = 5
START_SECONDS = 180.0

_CLOSE_SECONDS = 10


@contextmanager
def cluster_workers(address: str, resources: Resources, work: Path) -> Iterator[WorkerPool]:
    """Yield a pool of the workers that start in time on the cluster at `address`. `work` is the job's work folder."""
    with ray_session(address) as ray, ExitStack() as stack:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        count, needs = _places(nodes, resources.asked)
        actors = [_Actor(ray, needs, resources, Host(work.absolute())) for _ in range(count)]
        for actor in actors:
            stack.callback(actor.stop)
        ray.wait([actor.greeting for actor in actors], num_returns=count, timeout=START_SECONDS)
        ready = [actor for actor in actors if actor.is_ready(0)]
        if not ready:
            raise _no_workers()
        yield WorkerPool(ready, _no_workers)


def _places(nodes: list[dict[str, float]], asked: str) -> tuple[int, dict[str, int]]:
    """Return how many workers the nodes have room for, and the Ray resources that each needs.

    The workers use GPUs if there are any, unless the user `asked` for another device.
    """
    gpus = sum(int(node.get("GPU", 0)) for node in nodes)
    if gpus and asked.partition(":")[0] in ("auto", "cuda"):
        return gpus, {"num_gpus": 1, "num_cpus": 0}
    cpus = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    if asked.startswith("cuda") or not cpus:
        lacking = "GPU" if asked.startswith("cuda") else "CPU"
        raise BitwrightError(f"The Ray cluster has no {lacking}. Add a node that has one, or name another --device.")
    threads = max(1, torch.get_num_threads() // HELPERS)
    per_worker = min(threads, *cpus)
    count = sum(node_cpus // per_worker for node_cpus in cpus)
    return count, {"num_cpus": per_worker}


class _Actor(Worker):
    """This worker is the caller's handle on one `ClusterNode`. It starts a new node when that one dies."""

    def __init__(self, ray: Any, needs: dict[str, int], resources: Resources, host: Host) -> None:
        self._ray = ray
        self._host = host
        self._progress: dict[int, Progress] = {}
        if "num_gpus" in needs:
            device = "cuda"
        elif resources.asked == "mps":
            device = "mps"
        else:
            device = "cpu"
        self._settings = device, resources.max_memory, resources.max_disk, secrets.token_hex(8)
        self._class = ray.remote(scheduling_strategy="SPREAD", **needs)(ClusterNode)
        self._start()

    def _start(self) -> None:
        self._node = self._class.remote(*self._settings)
        #: The context that the node holds already, and that need not be sent again.
        self._context: Any = None
        self.greeting = self._node.describe.remote()

    def is_ready(self, seconds: float) -> bool:
        """Wait for the node to start, and check its version. A node that takes longer than `seconds` is killed."""
        answered, _ = self._ray.wait([self.greeting], timeout=seconds)
        if not answered:
            self._ray.kill(self._node)
            return False
        try:
            installed, self._capacity = self._ray.get(self.greeting)
        except self._ray.exceptions.RayError as error:
            raise BitwrightError(
                f"A Ray worker cannot start: {str(error).strip().splitlines()[-1].rstrip('.')}. "
                "Install the same Bitwright on every node, and check its device."
            ) from error
        if installed != version("bitwright"):
            raise BitwrightError(f"A Ray node has Bitwright {installed}. Install {version('bitwright')} on every node.")
        return True

    def capacity(self) -> Capacity:
        found: Capacity = self._capacity
        return found

    def perform(self, work: Work[Result], context: Any, task: Any, threads: Threading) -> Result:
        for _ in range(1 + RETRIES):
            try:
                result: Result = self._run_on_node(work, context, task, threads)
                return result
            except self._ray.exceptions.RayError:
                self._ray.kill(self._node)
                self._start()
                if not self.is_ready(START_SECONDS):
                    raise WorkerLostError from None
        raise BitwrightError(
            f"A Ray worker died {1 + RETRIES} times over one task. Give the nodes more memory, or lower --max-memory; "
            "the same command continues."
        )

    def stop(self) -> None:
        self._ray.wait([self._node.close.remote()], timeout=_CLOSE_SECONDS)
        self._ray.kill(self._node)
        self._host.close()

    def _run_on_node(self, work: Work[Any], context: Any, task: Any, threads: Threading) -> Any:
        """Send a task to the node, and answer its requests until it returns a result or a failure."""
        pack = partial(pickle_for_worker, reference_to=self._reference_to, pickler=self._ray.cloudpickle.CloudPickler)
        pickled_task = pack((work, task))
        reply = self._node.begin.remote(pickled_task, None if context is self._context else pack(context), threads)
        message = self._ray.get(reply)
        while isinstance(message, FileRequest):
            reply = self._node.resume.remote(self._answer(message.subject, message.arguments))
            message = self._ray.get(reply)
        self._context = context
        if isinstance(message, Failure):
            raise message.error
        return message

    def _reference_to(self, item: Any) -> Any:
        """Return a reference to an object that stays with the caller, or None for an object that is copied."""
        if isinstance(item, Progress):
            self._progress[id(item)] = item
            return "progress", id(item)
        if isinstance(item, Path | Store):
            return self._host.name(item)
        return None

    def _answer(self, subject: str, arguments: tuple[Any, ...]) -> Any:
        if subject == "advance":
            key, amount = arguments
            return self._progress[key].advance(amount)
        return getattr(self._host, subject)(*arguments)


def _no_workers() -> BitwrightError:
    return BitwrightError(
        f"The Ray cluster has started no worker in {START_SECONDS:.0f} seconds. Free its GPUs or CPUs, or add a node; "
        "the same command continues."
    )
