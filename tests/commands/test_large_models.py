"""What the owners of today's large models meet: FP8 and MXFP4 sources, towers, fragile biases, memory."""

import contextlib
import json

import pytest
import tiny
import torch
from loaders import mlx_logits
from PIL import Image
from running import Listener, cli, cli_json, decoded, logits, open_source
from serving import serve
from torch.utils._python_dispatch import TorchDispatchMode

import bitwright
from bitwright.backend import resources
from bitwright.measure import measurements
from bitwright.model.graph.cache import cache_layers
from bitwright.pipeline import output, record

pytestmark = pytest.mark.job_steps("timing")

DOWN, UP = (f"model.layers.0.mlp.{part}_proj.weight" for part in ("down", "up"))
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.mark.families
def test_fp8_is_decoded_with_the_configured_blocks_and_never_copied_bare(tmp_path, out):
    """Up has a 200-row edge block, down a width that 128 does not divide, and q a scalar scale."""
    q, plain = "model.layers.0.self_attn.q_proj.weight", {}

    def narrow(stored):
        for name in (UP, DOWN, q):
            rows, columns = stored[name].shape
            scales = torch.rand(() if name == q else (-(-rows // 128), -(-columns // 128))) + 0.1
            spread = scales if name == q else scales[torch.arange(rows) // 128][:, torch.arange(columns) // 128]
            stored |= {name: (stored[name] / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            plain[name] = stored[name].float() * spread

    source = tiny.make(tmp_path / "float", intermediate_size=200, dtype=torch.bfloat16)
    source = tiny.edited(source, tmp_path / "fp8", narrow, quantization_config=FP8)
    assert all(decoded(source, name).equal(values) for name, values in plain.items())
    manifest = bitwright.quantize(source, out, bits=8, tokens=256).manifest
    assert tiny.tensors(out)[DOWN].equal(plain[DOWN].bfloat16()) and "quant_method" not in str(tiny.config(out))
    assert {t.action for t in manifest.tensors if "scale_inv" in t.name} == {"merged"}
    assert manifest.comparison.artifacts[0].kl < 1e-3 and not bitwright.audit(out).findings
    bare = tiny.edited(source, tmp_path / "bare", lambda stored: stored.pop(f"{UP}_scale_inv"))
    assert "no scale" in cli("quantize", bare, "-o", tmp_path / "no", "--bits", 4, code=2).stderr


@pytest.mark.families
def test_an_mxfp4_source_keeps_its_experts_without_loss(source_of, tmp_path, out):
    def pack(stored):
        for name in [name for name in stored if name.endswith("_proj")]:
            experts, columns, rows = stored[name].shape
            codes = torch.randint(16, (experts, rows, columns // 32, 32), dtype=torch.uint8)
            scales = torch.randint(121, 124, codes.shape[:3], dtype=torch.uint8)
            plain[name] = (E2M1[codes.long()] * 2.0 ** (scales[..., None].float() - 127)).flatten(2).mT
            stored |= {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": scales}
            del stored[name]

    plain = {}
    source = tiny.edited(source_of("gpt_oss"), tmp_path / "mxfp4", pack, quantization_config={"quant_method": "mxfp4"})
    expected = tiny.whole(tiny.edited(source_of("gpt_oss"), tmp_path / "float", lambda stored: stored.update(plain)))
    assert tiny.distance(logits(source), expected(tiny.IDS).logits.detach()) < 1e-5
    result = bitwright.quantize(source, out, bpw=6, tokens=256)
    assert {t.action for t in result.manifest.tensors if t.name.endswith("_blocks")} == {"repacked"}
    assert tiny.distance(mlx_logits(out), logits(out)) < 2e-4


def test_towers_stay_as_they_are_and_count_in_the_budget(source_of, out):
    source = source_of("idefics3")
    plan = bitwright.quantize(source, out, bpw=20, pins=["*=4"], effort="quick").plan
    name = "vision_model.encoder.layers.0.mlp.fc1.weight"
    assert tiny.tensors(out)[name].equal(tiny.tensors(source)[f"model.{name}"])
    assert plan.source.parameters == sum(parameter.numel() for parameter in tiny.whole(source).parameters())
    assert "cannot be met" in cli("plan", source, "--bpw", 8, "--effort", "quick", code=2).stderr


@pytest.mark.families
def test_calibration_files_may_hold_images(source_of, tmp_path, out):
    source = tiny.with_processor(source_of("idefics3"), tmp_path / "source")
    records = [{"image": "a.png", "text": tiny.words(300)}, {"text": tiny.words(300, 1)}]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    settings = {"bits": 4, "calibration": tmp_path / "data.jsonl", "tokens": 256}
    with pytest.raises(bitwright.BitwrightError, match="Cannot read the image"):
        bitwright.plan(source, **settings)
    plans = []
    for colour in ("red", "blue"):
        Image.new("RGB", (40, 30), colour).save(tmp_path / "a.png")
        plans.append(bitwright.plan(source, **settings))
    assert plans[0].calibration.sha256 != plans[1].calibration.sha256 and plans[0].tensors != plans[1].tensors
    assert "processor_config.json" in bitwright.quantize(source, out, **settings).manifest.side_files


@pytest.mark.families
@pytest.mark.parametrize("to", ["mlx", "autoround", "compressed-tensors", "cactus"])
def test_a_float32_bias_keeps_its_ordering_in_every_output(tmp_path, out, to):
    def narrow(stored):
        stored.update({key: value.bfloat16() for key, value in stored.items() if key != name})

    name = "model.layers.1.feed_forward.expert_bias"
    source = tiny.edited(tiny.make(tmp_path / "f32", "lfm2_moe", bias=(6.88, 7.12)), tmp_path / "source", narrow)
    bitwright.quantize(source, out, to=to, bits=4, effort="quick")
    ours, theirs = decoded(out, name), decoded(source, name)
    assert ours.argsort().equal(theirs.argsort()) and (to == "cactus" or (theirs - ours).std() < 1e-6)


def test_fragile_biases_are_centred_where_the_format_does_not_need_it(tmp_path, out):
    source, listener = tiny.make(tmp_path / "source", "glm4_moe", bias=(34.0, 34.6)), Listener()
    result = bitwright.quantize(source, out, bits="float", effort="quick", reporter=listener)
    assert len(listener.notices) == 1 and "they are centred" in listener.notices[0]
    assert result.plan.options.centre_biases
    assert tiny.distance(logits(out), logits(source)) < 1e-5 and not bitwright.audit(out).findings
    assert "selection biases were centred" in (out / "README.md").read_text()


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "deepseek_v3", "glm_shared", "qwen3_5_text", "lfm2"])
def test_cache_sizes_are_those_of_transformers(source_of, family):
    """Its cache is in float32 here, and its sliding layers keep one token less."""
    cache = tiny.whole(source_of(family))(tiny.IDS[:1], use_cache=True).cache
    for ours, theirs in zip(cache_layers(open_source(source_of(family)).inventory), cache.layers, strict=True):
        held = {
            name: value for name, value in vars(theirs).items() if "state" in name or "keys" in name or name == "values"
        }
        leaves = [leaf for leaf in torch.utils._pytree.tree_leaves(held) if isinstance(leaf, torch.Tensor)]
        expected = sum(leaf.numel() * (4 if leaf.shape[1:] == (4, 32, 32) else 2) for leaf in leaves if leaf.dim() > 1)
        assert ours.nbytes(7 if ours.kind == "sliding" else tiny.IDS.shape[1]) == expected


@pytest.mark.system
def test_a_preview_of_755_gb_reads_only_headers(glm):
    with serve(glm) as server:
        plan = cli_json(
            "plan", server.url, "--to", "autoround", "--fit", "512GB", "--context", 131072, "--effort", "quick"
        )
    needed = plan["bytes"] + plan["memory"]["cache_bytes"] + plan["memory"]["buffer_bytes"]
    assert server.sent < 30_000_000 and 0.98 * 512e9 < needed <= 512e9
    assert plan["memory"]["cache_bytes"] == 2 * 131072 * (78 * 576 + 21 * 128)
    assert plan["estimate"]["tokens"] == 262_144 and min(plan["estimate"][k] for k in ("seconds", "memory_bytes")) > 0


@pytest.mark.families
@pytest.mark.parametrize("command", [["quantize", "--bits", 4, "-o"], ["plan", "--bits", 4, "-o"], ["compare"]])
def test_too_little_memory_is_refused_with_the_need(dense, out, command):
    arguments = command[0], dense, *command[1:], dense if command == ["compare"] else out
    assert "needs about" in cli(*arguments, "--max-memory", "100MB", code=2).stderr
    assert "no device 'tpu'" in cli(*arguments, "--device", "tpu", code=2).stderr
    cli(*arguments, "--max-memory", "2GB", "--device", "cpu", *([] if command == ["compare"] else ["--tokens", 64]))


def test_a_disk_without_room_is_refused_before_the_work(dense, out, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 10**6}))
    result = cli("quantize", dense, "-o", out, "--bits", 4, code=2)
    assert "Make room" in result.stderr and "Measuring" not in result.stderr


class Counter(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_"):
            self.operations += 2 * args[-2].numel() * args[-1].shape[-1]
        elif "cholesky" in func.__name__:
            self.operations += args[0].numel() * args[0].shape[-1] // 3
        return func(*args, **(kwargs or {}))


@pytest.mark.families
@pytest.mark.parametrize("kept", [0, 10**9])
def test_the_estimate_counts_the_operations_that_a_run_makes(tmp_path, out, text, monkeypatch, kept):
    source = tiny.make(tmp_path / "source", "granitemoe", hidden_size=512, intermediate_size=512, num_hidden_layers=1)
    monkeypatch.setattr(measurements, "KEPT_HESSIAN_BYTES", kept)
    monkeypatch.setattr(record, "closing_checks", lambda *_: output.CheckResults(None, (), {}))
    monkeypatch.setattr(resources, "overlapping", lambda _: contextlib.nullcontext())  # the counter sees one thread
    with Counter() as counter:
        bitwright.quantize(source, out, bpw=5, calibration=text, tokens=2048)
    estimate = bitwright.plan(source, bpw=5, tokens=2048, effort="quick").estimate
    assert counter.operations == pytest.approx(estimate.operations, rel=0.15)
