"""Ray: long-lived workers that share no folder with their caller."""

import os
import re
import socket
from collections import defaultdict

import psutil
import pytest
import torch
from loopback import loopback_only
from serving import serve

import bitwright
from bitwright.backend import cluster
from bitwright.backend.ray_session import isolated_startup


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.system
@loopback_only
def test_two_nodes_give_the_same_bytes_though_a_worker_is_killed(moe, tmp_path, out, monkeypatch):
    """The source is behind a URL, and they get it from the caller, as they do every work file."""
    from ray.cluster_utils import Cluster

    expected = weights(bitwright.quantize(moe, tmp_path / "local", bpw=5, tokens=256).output)
    is_ready, upload, started, layers = cluster._Actor.is_ready, cluster.Host.upload, [], defaultdict(set)

    def note_process(actor, seconds):
        ready = is_ready(actor, seconds)
        started.append((actor._host, actor._ray.get(actor._node.__ray_call__.remote(lambda _: os.getpid()))))
        return ready

    def kill_amid_the_backward_pass(host, name, *rest):
        upload(host, name, *rest)
        layers[host].update(re.findall(r"/model\.layers\.(\d+)", name))
        if "state-gradient" in name and layers[host] and len(started) == 2:
            psutil.Process(dict(started)[host]).kill()

    monkeypatch.setattr(cluster._Actor, "is_ready", note_process)
    monkeypatch.setattr(cluster.Host, "upload", kill_amid_the_backward_pass)
    cpus = max(1, torch.get_num_threads() // 2)
    node = {"num_cpus": cpus, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
    monkeypatch.setenv("RAY_AUTH_TOKEN", "for-this-test")  # or Ray would write one into the home folder
    nodes = Cluster()
    try:
        with isolated_startup():
            nodes.add_node(**node)
            nodes.add_node(**node)
        with serve(moe) as server:
            bitwright.quantize(server.url, out, ray=nodes.address, bpw=5, tokens=256, max_disk="20MB")
    finally:
        nodes.shutdown()
    assert len(started) == 3 and weights(out) == expected and sorted(map(sorted, layers.values())) == [["0"], ["1"]]


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ("auto", (3, {"num_gpus": 1, "num_cpus": 0})),
        ("cuda", (3, {"num_gpus": 1, "num_cpus": 0})),
        ("cpu", (5, {"num_cpus": 2})),
    ],
)
def test_a_head_without_a_gpu_uses_those_of_its_nodes(asked, expected, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cluster.Resources.of(asked, None, cluster=True).asked == asked
    assert cluster._places([{"CPU": 2}, {"CPU": 4, "GPU": 2}, {"CPU": 5, "GPU": 1}], asked) == expected
    with pytest.raises(bitwright.BitwrightError, match="has no GPU"):
        cluster._places([{"CPU": 2}], "cuda")


def test_a_dead_ray_address_is_refused_at_once(moe, out):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(bitwright.BitwrightError, match="Cannot reach a Ray cluster"):
            bitwright.quantize(moe, out, ray=f"127.0.0.1:{unused.getsockname()[1]}", bpw=6)
