"""The caller's side of a Ray cluster: a long-lived worker for each GPU, whose requests for files it answers."""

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
from bitwright.backend.workers import Progress, Result, Work, Worker, WorkerLostError, WorkerPool, packed
from bitwright.errors import BitwrightError
from bitwright.store.files import Store
from bitwright.store.mirror import Host

RETRIES = 5  # of a task whose worker died
START_SECONDS = 180.0

_CLOSE_SECONDS = 10


@contextmanager
def cluster_workers(address: str, resources: Resources, work: Path) -> Iterator[WorkerPool]:
    with ray_session(address) as ray, ExitStack() as stack:
        count, needs = _places([node["Resources"] for node in ray.nodes() if node["Alive"]], resources.asked)
        actors = [_Actor(ray, needs, resources, Host(work.absolute())) for _ in range(count)]
        for actor in actors:
            stack.callback(actor.stop)
        ray.wait([actor.greeting for actor in actors], num_returns=count, timeout=START_SECONDS)
        if not (ready := [actor for actor in actors if actor.is_ready(0)]):
            raise _no_workers()
        yield WorkerPool(ready, _no_workers)


def _places(nodes: list[dict[str, float]], asked: str) -> tuple[int, dict[str, int]]:
    """How many workers there is room for, and what each needs. Unless the CPU is asked for, GPUs are used if any."""
    gpus, threads = sum(int(node.get("GPU", 0)) for node in nodes), max(1, torch.get_num_threads() // HELPERS)
    if gpus and asked.partition(":")[0] in ("auto", "cuda"):
        return gpus, {"num_gpus": 1, "num_cpus": 0}
    cpus = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    if asked.startswith("cuda") or not cpus:
        lacking = "GPU" if asked.startswith("cuda") else "CPU"
        raise BitwrightError(f"The Ray cluster has no {lacking}. Add a node that has one, or name another --device.")
    each = min(threads, *cpus)
    return sum(own // each for own in cpus), {"num_cpus": each}


class _Actor(Worker):
    def __init__(self, ray: Any, needs: dict[str, int], resources: Resources, host: Host) -> None:
        self._ray, self._host, self._progress = ray, host, dict[int, Progress]()
        device = "cuda" if "num_gpus" in needs else "mps" if resources.asked == "mps" else "cpu"
        self._settings = device, resources.max_memory, resources.max_disk, secrets.token_hex(8)
        self._class = ray.remote(scheduling_strategy="SPREAD", **needs)(ClusterNode)
        self._start()

    def _start(self) -> None:
        self._node, self._context = self._class.remote(*self._settings), None
        self.greeting = self._node.describe.remote()

    def is_ready(self, seconds: float) -> bool:
        if not self._ray.wait([self.greeting], timeout=seconds)[0]:
            self._ray.kill(self._node)
            return False
        try:
            theirs, self._capacity = self._ray.get(self.greeting)
        except self._ray.exceptions.RayError as error:
            raise BitwrightError(
                f"A Ray worker cannot start: {str(error).strip().splitlines()[-1].rstrip('.')}. "
                "Install the same Bitwright on every node, and check its device."
            ) from error
        if theirs != version("bitwright"):
            raise BitwrightError(f"A Ray node has Bitwright {theirs}. Install {version('bitwright')} on every node.")
        return True

    def capacity(self) -> Capacity:
        found: Capacity = self._capacity
        return found

    def perform(self, work: Work[Result], context: Any, task: Any, threads: Threading) -> Result:
        for _ in range(1 + RETRIES):
            try:
                result: Result = self._converse(work, context, task, threads)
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

    def _converse(self, work: Work[Any], context: Any, task: Any, threads: Threading) -> Any:
        pack = partial(packed, name=self._name, pickler=self._ray.cloudpickle.CloudPickler)
        reply = self._node.begin.remote(
            pack((work, task)), None if context is self._context else pack(context), threads
        )
        while isinstance(message := self._ray.get(reply), FileRequest):
            reply = self._node.resume.remote(self._answer(*message))
        self._context = context
        if isinstance(message, Failure):
            raise message.error
        return message

    def _name(self, own: Any) -> Any:
        if isinstance(own, Progress):
            return "progress", id(self._progress.setdefault(id(own), own))
        return self._host.name(own) if isinstance(own, Path | Store) else None

    def _answer(self, subject: str, arguments: tuple[Any, ...]) -> Any:
        if subject == "advance":
            return self._progress[arguments[0]].advance(arguments[1])
        return getattr(self._host, subject)(*arguments)


def _no_workers() -> BitwrightError:
    return BitwrightError(
        f"The Ray cluster has started no worker in {START_SECONDS:.0f} seconds. Free its GPUs or CPUs, or add a node; "
        "the same command continues."
    )
