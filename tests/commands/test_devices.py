"""CUDA where there is one, and its branches and those of MPS on a simulated device."""

import pytest
import tiny
import torch
from running import Listener, decoded, parts
from simulated import backend_like, simulated
from torch.nn.attention import SDPBackend, sdpa_kernel

import bitwright
from bitwright.backend import device, resources
from bitwright.evaluate import divergence
from bitwright.formats.read.model import open_model
from bitwright.measure import passes
from bitwright.model.run import attention
from bitwright.model.weights.loader import Weights
from bitwright.pipeline import selftest, stages
from bitwright.solver import placement

pytestmark = pytest.mark.job_steps("plain_rounding")


@pytest.fixture
def untested(monkeypatch):
    monkeypatch.setattr(selftest, "_fault", lambda *_: None)


def weights(result):
    return {name: (result.output / name).read_bytes() for name in result.files}


@pytest.mark.families
@pytest.mark.parametrize(
    ("kind", "family", "settings"),
    [
        ("cuda", "granitemoe", {"bpw": 5, "tokens": 16, "precision": "bfloat16"}),
        *((kind, "granitemoe", {"bits": 4, "tokens": 2560, "calibration": "built-in"}) for kind in ("cuda", "mps")),
        ("mps", "llama", {"bits": 4, "tokens": 16, "rotate": True}),
        ("cuda", "llama", {"to": "compressed-tensors", "bits": "nvfp4", "tokens": 16, "kv_cache": "fp8"}),
        ("cuda", "llama", {"to": "compressed-tensors", "bits": "fp8", "effort": "quick"}),
        ("cuda", "lfm2_moe", {"to": "cactus", "bpw": 5, "tokens": 16, "effort": "max"}),
        ("mps", "granitemoe", {"bpw": 5, "tokens": 16, "effort": "max"}),
        ("mps", "llama", {"to": "compressed-tensors", "bits": "fp8", "effort": "quick"}),
    ],
)
def test_every_stage_gives_the_cpus_bytes(source_of, kind, family, settings, tmp_path, monkeypatch, untested):
    """The CPU takes the same batches and the same attention, since any other order of sums gives other codes."""
    source = source_of(family)
    monkeypatch.setattr(attention, "_is_plain", lambda *_, **__: False)
    monkeypatch.setattr(attention, "_is_one_step", lambda *_, **__: False)
    with sdpa_kernel(SDPBackend.MATH):
        with monkeypatch.context() as patch:
            patch.setitem(device.BACKENDS, "cpu", backend_like(kind, 80 * 2**30))
            patch.setattr(resources, "HELPERS", 10**6)
            expected = bitwright.quantize(source, tmp_path / "cpu", device="cpu", **settings)
        with simulated(kind) as seen:
            found = bitwright.quantize(source, tmp_path / "device", device="meta", **settings)
    assert weights(found) == weights(expected) and bool(seen.launches) == (kind == "cuda" and "tokens" in settings)
    assert found.comparison.artifacts[0].kl == pytest.approx(expected.comparison.artifacts[0].kl, rel=1e-4)


@pytest.mark.families
@pytest.mark.parametrize(
    ("kind", "name"), [("cuda", "bert with tanh"), ("mps", "bert reranker"), ("cuda", "qwen3 reranker")]
)
def test_examples_run_on_the_device(reader_of, kind, name, tmp_path, untested):
    settings = {"to": "compressed-tensors", "bits": 4, "group_size": 32, "tokens": 1024}
    expected = bitwright.quantize(reader_of(name), tmp_path / "cpu", device="cpu", **settings)
    with simulated(kind):
        found = bitwright.quantize(reader_of(name), tmp_path / "device", device="meta", **settings)
    assert found.plan.predicted_loss == pytest.approx(expected.plan.predicted_loss, rel=0.02)


@pytest.mark.families
def test_codebooks_are_rounded_on_the_device(tmp_path, calibrated, untested):
    source = tiny.make(tmp_path / "source", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    settings = {"to": "gguf", "bits": "IQ2_XS", **calibrated, "tokens": 512}
    expected = bitwright.quantize(source, tmp_path / "cpu", device="cpu", **settings)
    with simulated("cuda") as seen:
        found = bitwright.quantize(source, tmp_path / "device", device="meta", **settings)
    losses = [sum(part.predicted_loss or 0 for part in parts(result.manifest)) for result in (found, expected)]
    assert seen.launches and losses[0] == pytest.approx(losses[1], rel=0.02)


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_fp8_travels_as_bytes(dense, tmp_path, kind):
    def narrow(stored):
        stored |= {name: stored[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.tensor([[0.5]])}

    name, fp8 = "model.layers.0.mlp.down_proj.weight", {"quant_method": "fp8", "weight_block_size": [128, 128]}
    source = tiny.edited(dense, tmp_path / "fp8", narrow, quantization_config=fp8)
    headers, expected = Weights(open_model(source)), decoded(source, name)
    with simulated(kind) as seen:
        there = Weights(headers.source, headers.inventory, device.find_backend("meta"))
        assert there.upload(there.inventory.weights[name]).cpu().equal(expected)
    assert seen.uploaded < 1.2 * expected.numel()


@pytest.mark.families
@pytest.mark.parametrize(
    ("to", "bits"), [("mlx", 3), ("autoround", 4), *(("compressed-tensors", bits) for bits in (4, "int8", "mxfp4"))]
)
def test_packed_codes_are_decoded_on_the_device(dense, out, to, bits):
    bitwright.quantize(dense, out, to=to, bits=bits, effort="quick", device="cpu")
    name, headers = "model.layers.0.mlp.down_proj.weight", Weights(open_model(out))
    with simulated("mps") as seen:
        there = Weights(headers.source, headers.inventory, device.find_backend("meta"))
        found = there.upload(there.inventory.weights[name]).cpu()
    assert found.equal(decoded(out, name)) and seen.uploaded < (1.2 if bits == "int8" else 0.8) * found.numel()


@pytest.mark.families
def test_a_sound_device_passes_the_test_at_start_up_and_one_that_reports_no_kl_does_not(monkeypatch):
    kl, listener = divergence.token_kl, Listener()
    monkeypatch.setattr(selftest, "_SETTINGS", selftest.Settings(tokens=16))
    with simulated("mps"):
        named = resources.Resources.of("meta", None)
        selftest._fault.cache_clear()
        assert selftest.self_tested(named, listener) is named
        selftest._fault.cache_clear()
        monkeypatch.setattr(divergence, "token_kl", lambda p, q: kl(p, q) * p.is_cpu)
        with pytest.raises(bitwright.BitwrightError, match=r"meta fails a small job: it measures a KL of 0 "):
            selftest.self_tested(named, listener)
        assert selftest.self_tested(selftest.replace(named, asked="auto"), listener).device.type == "cpu"
        selftest._fault.cache_clear()
    assert len(listener.notices) == 1 and "so the CPU is used" in listener.notices[0]


def test_a_bad_option_is_refused_before_the_device_is_tested(dense, out):
    with simulated("cuda"), pytest.raises(bitwright.BitwrightError, match="--bits 7"):
        bitwright.quantize(dense, out, bits=7, device="meta", reporter=(listener := Listener()))
    assert not listener.stages


def test_a_job_too_large_for_the_free_memory_is_refused(dense, out, untested):
    with simulated("cuda", memory=10**8), pytest.raises(bitwright.BitwrightError, match=r"meta has 100.* MB free"):
        bitwright.quantize(dense, out, bits=4, device="meta")


@pytest.mark.families
def test_running_out_of_memory_halves_the_batches(moe, tmp_path, calibrated, batches, monkeypatch):
    """In the middle of the backward pass, and again in rounding."""
    backward, round_tasks, listener = passes.backward_stage, stages.round_tasks, Listener()

    def hungry_backward(model, stage, *rest):
        if model.backend.batches.tokens > 1024 and stage == 0:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return backward(model, stage, *rest)

    def hungry_rounding(quantizer, tasks):
        if quantizer.weights.backend.batches.tokens > 512 and tasks[0].input_group.startswith("model.layers.1"):
            raise RuntimeError("MPS backend out of memory")
        round_tasks(quantizer, tasks)

    expected = bitwright.quantize(moe, tmp_path / "roomy", bpw=5, **calibrated)
    monkeypatch.setattr(passes, "backward_stage", hungry_backward)
    monkeypatch.setattr(stages, "round_tasks", hungry_rounding)
    found = bitwright.quantize(moe, tmp_path / "tight", bpw=5, reporter=listener, **calibrated)
    assert sum("half the size" in notice for notice in listener.notices) == 2
    assert found.plan.predicted_loss == pytest.approx(expected.plan.predicted_loss, rel=0.02)
    monkeypatch.setattr(passes, "backward_stage", lambda *_: (_ for _ in ()).throw(torch.OutOfMemoryError()))
    with pytest.raises(bitwright.BitwrightError, match="ran out of memory"):
        bitwright.quantize(moe, tmp_path / "never", bpw=5, **calibrated)


@pytest.mark.families
def test_every_gpu_of_a_machine_takes_its_own_layers(moe, tmp_path, calibrated, monkeypatch, recipe):
    recipe(min_gradient_tokens=512)
    expected, round_tasks, seen = (
        bitwright.quantize(moe, tmp_path / "one", bpw=5, **calibrated),
        stages.round_tasks,
        set(),
    )

    def noted(quantizer, tasks):
        seen.add(quantizer.weights.device.index)
        round_tasks(quantizer, tasks)

    monkeypatch.setattr(device.Backend, "count", staticmethod(lambda: 2))
    monkeypatch.setattr(placement, "cuda_failure", lambda _: None)
    monkeypatch.setattr(selftest, "_fault", lambda *_: None)
    monkeypatch.setattr(stages, "round_tasks", noted)
    assert weights(bitwright.quantize(moe, tmp_path / "two", bpw=5, **calibrated)) == weights(expected)
    assert seen == {0, 1}


def test_mps_meets_few_shapes():
    backend = device.Mps()
    assert all(sum(backend.runs(tokens)) == tokens for tokens in range(5000))
    assert len({size for tokens in range(5000) for size in backend.runs(tokens)}) == 12


@pytest.mark.families
@pytest.mark.device
@pytest.mark.parametrize(
    ("family", "to"),
    [*((family, "mlx") for family in ("granitemoe", "qwen3_5_moe", "gpt_oss")), ("llama", "gguf"), ("lfm2", "cactus")],
)
def test_cuda_repeats_itself_and_loses_what_the_cpu_does(source_of, family, to, tmp_path):
    source, settings = source_of(family), {"to": to, "bpw": 6, "tokens": 1024, "effort": "max"}
    settings |= {"bpw": 14} if family == "qwen3_5_moe" else {}  # its tower stays in float
    expected, found, again = (
        bitwright.quantize(source, tmp_path / str(run), device=device, **settings)
        for run, device in enumerate(("cpu", "cuda", "cuda"))
    )
    assert found.manifest == again.manifest.model_copy(update={"comparison": found.comparison})
    assert found.plan.predicted_loss == pytest.approx(expected.plan.predicted_loss, rel=0.2)
    scores = bitwright.compare(source, [expected.output, found.output], device="cuda").artifacts
    assert scores[1].kl == pytest.approx(scores[0].kl, rel=0.3)


@pytest.mark.families
@pytest.mark.device
@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_cuda_measures_the_sample_and_the_rest_as_the_cpu_does(source_of, family, tmp_path):
    settings = {"bpw": 5, "calibration": "built-in", "tokens": 4096}
    expected, found = (
        bitwright.quantize(source_of(family), tmp_path / device, device=device, precision=precision, **settings)
        for device, precision in (("cpu", "float32"), ("cuda", "bfloat16"))
    )
    assert found.plan.predicted_loss == pytest.approx(expected.plan.predicted_loss, rel=0.1)
    assert found.comparison.artifacts[0].kl == pytest.approx(expected.comparison.artifacts[0].kl, rel=0.3)
