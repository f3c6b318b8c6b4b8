"""Plans for a GPU beside a host, and what llama.cpp makes of them."""

import math
import re
import shlex
import subprocess

import pytest
import sparse
import tiny
from shapes import SHAPES

import bitwright
from bitwright.formats.gguf.container import open_either
from bitwright.model.graph.trace import graph_of

QUICK = {"to": "gguf", "effort": "quick"}
SMALL = {"fit": "900kB", "host_memory": "400kB", "context": 8, **QUICK}


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return tiny.make(
        tmp_path_factory.mktemp("placed") / "source",
        "qwen3_moe",
        norm_topk_prob=True,
        num_hidden_layers=6,
        moe_intermediate_size=128,
    )


def assert_fits(plan):
    """Count each side again, by the rules of llama.cpp's loader."""
    memory, host = plan.memory, plan.memory.host
    loaded = [tensor for tensor in plan.tensors if tensor.role != "mtp"]
    on_host = [t for t in loaded if t.role == "embedding" or (t.role == "expert" and t.layer < host.expert_layers)]
    assert host.weight_bytes == sum(tensor.bytes for tensor in on_host) <= host.memory_bytes - host.buffer_bytes
    assert host.gpu_weight_bytes == sum(tensor.bytes for tensor in loaded) - host.weight_bytes
    assert host.gpu_weight_bytes + memory.cache_bytes + memory.buffer_bytes <= memory.fit_bytes
    assert f"--n-cpu-moe {host.expert_layers} " in memory.command


def bpw(plan, *roles):
    tensors = [tensor for tensor in plan.tensors if tensor.role in roles]
    return 8 * sum(tensor.bytes for tensor in tensors) / sum(math.prod(tensor.shape) for tensor in tensors)


def test_both_sides_fit_and_a_token_reads_its_share_of_the_experts(experts):
    plan = bitwright.plan(experts, **SMALL)
    assert_fits(plan)
    host = plan.memory.host
    on_host = sum(t.bytes for t in plan.tensors if t.role == "expert" and t.layer < host.expert_layers)
    assert 0 < host.expert_layers < 6 and host.read_bytes == on_host * 2 / 8
    roomy = bitwright.plan(experts, **SMALL | {"fit": "100MB"})
    assert roomy.memory.host.expert_layers == roomy.memory.host.read_bytes == 0 and bpw(roomy, "expert") <= 8.5


def test_speed_costs_little_loss_and_saves_reads(experts):
    roomy = SMALL | {"host_memory": "10MB"}
    closest, usual = bitwright.plan(experts, ignore_speed=True, **roomy), bitwright.plan(experts, **roomy)
    assert usual.memory.host.read_bytes < closest.memory.host.read_bytes
    assert closest.predicted_loss < usual.predicted_loss <= 1.03 * closest.predicted_loss + 0.001


def test_only_the_type_for_odd_widths_fits_and_it_is_kept_from_ollama(experts):
    plan = bitwright.plan(experts, **SMALL | {"fit": "500kB"})
    assert_fits(plan)
    assert "Q2_0" in {tensor.scheme for tensor in plan.tensors}
    with pytest.raises(bitwright.BitwrightError, match="With --low-bits"):
        bitwright.plan(experts, bpw=4, **QUICK)
    with pytest.raises(bitwright.BitwrightError, match=r"No release of Ollama.*Q2_0"):
        bitwright.plan(experts, bits="Q2_0", to="ollama", effort="quick")


@pytest.mark.parametrize(
    ("changes", "said"),
    [({"fit": "100kB"}, "The GPU needs"), ({"fit": "400kB", "host_memory": "50kB"}, "the host needs")],
)
def test_the_memory_that_is_too_small_is_named(experts, changes, said):
    with pytest.raises(bitwright.BitwrightError, match=said):
        bitwright.plan(experts, **SMALL | changes)


def test_a_dense_model_has_nothing_to_place(dense):
    with pytest.raises(bitwright.BitwrightError, match="this model has none"):
        bitwright.plan(dense, **SMALL)


def test_a_stored_plan_keeps_its_placement_and_the_hosts_tensors_lie_together(experts, out):
    plan = bitwright.plan(experts, **SMALL)
    result = bitwright.quantize(experts, out, plan=plan)
    assert result.plan.memory == plan.memory
    names = list(open_either(out).tensors)
    on_host = re.compile(rf"token_embd|blk\.[0-{plan.memory.host.expert_layers - 1}]\.ffn_\w+_exps")
    assert names == sorted(names, key=lambda name: not on_host.match(name))
    card = (out / "README.md").read_text()
    assert plan.memory.command in card and "ollama create" not in card and "from the host" in card


def test_llama_cpp_takes_the_command(experts, out, llama_cpp_on_path):
    result = bitwright.quantize(experts, out, **SMALL | {"host_memory": "10MB", "context": 64, "fit": "1.5MB"})
    command = [*shlex.split(result.plan.memory.command), "-p", "ka", "--grammar", 'root ::= "ka"', "--single-turn"]
    assert subprocess.run(command, cwd=out, capture_output=True, stdin=subprocess.DEVNULL, timeout=120).returncode == 0


@pytest.mark.system
def test_a_30b_model_for_a_laptop(tmp_path):
    config = SHAPES["Qwen3-30B-A3B"] | {"norm_topk_prob": True}
    source = sparse.write(
        tmp_path / "qwen", config, {name: ("BF16", shape) for name, shape in graph_of(config).shapes.items()}
    )
    plan = bitwright.plan(source, fit="8GB", host_memory="32GB", **QUICK)
    assert_fits(plan)
    assert bpw(plan, "expert") > 5 and plan.memory.needed(plan.bytes) > 7e9


@pytest.mark.system
def test_a_750b_model_for_a_workstation(converter, glm):
    plan = bitwright.plan(glm, fit="24GB", host_memory="256GB", **QUICK)
    assert_fits(plan)
    assert 2.3 < bpw(plan, "expert") < bpw(plan, "attention")
