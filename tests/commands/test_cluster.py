"""Ray: long-lived workers that share no folder with their caller."""

import socket

import psutil
import pytest
import torch
from running import Listener
from serving import serve

import bitwright
from bitwright.backend import cluster
from bitwright.measure import measurements


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def workers():
    children = psutil.Process().children(recursive=True)
    return [own for own in children if own.status() != psutil.STATUS_ZOMBIE and "ray::Node" in " ".join(own.cmdline())]


def test_two_nodes_give_the_same_bytes_though_a_worker_is_killed(moe, tmp_path, out, monkeypatch):
    """The source is behind a URL and they get it from the caller, as they do every work file."""
    from ray.cluster_utils import Cluster

    monkeypatch.setattr(measurements, "KEPT_HESSIAN_BYTES", 0)
    expected = weights(bitwright.quantize(moe, tmp_path / "local", bpw=5, tokens=512).output)
    upload, uploaded, seen, killed = cluster.Host.upload, {}, set(), []

    def watched(host, name, *rest):
        seen.update(own.pid for own in workers())
        uploaded.setdefault(id(host), []).append(name)
        upload(host, name, *rest)
        if (
            "state-gradient" in name
            and len(uploaded) == 2
            and sum("gradient" in own for own in uploaded[id(host)]) == 3
        ):
            (victim,) = [own for own in workers() if own.pid == actor_pid(host)]
            killed.append(victim.pid) or victim.kill()

    def actor_pid(host):
        return pids[id(host)]

    def noting(actor, seconds):
        found = is_ready(actor, seconds)
        pids[id(actor._host)] = actor._ray.get(actor._node.__ray_call__.remote(lambda _: psutil.Process().pid))
        return found

    pids, is_ready = {}, cluster._Actor.is_ready
    monkeypatch.setattr(cluster._Actor, "is_ready", noting)
    monkeypatch.setattr(cluster.Host, "upload", watched)
    cpus = max(1, torch.get_num_threads() // 2)
    node = {"num_cpus": cpus, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
    nodes = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        nodes.add_node(**node)
        with serve(moe) as server:
            bitwright.quantize(server.url, out, ray=nodes.address, bpw=5, tokens=512, reporter=Listener())
    finally:
        nodes.shutdown()
    assert len(killed) == 1 and len(seen) == 3 and weights(out) == expected
    passes = [{name.split(".")[2] for name in own if "/model.layers." in name} for own in uploaded.values()]
    assert sorted(map(sorted, passes)) == [["0"], ["1"]]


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
