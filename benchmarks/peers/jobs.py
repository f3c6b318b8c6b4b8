"""One peer's run, inside that peer's environment: `python jobs.py JOB SOURCE INPUTS OUTPUT SETTING`."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any


def _model(source: Path, inputs: Path) -> tuple[Any, Any, list[list[int]]]:
    """Return the model, its tokenizer and the windows. It is in float32, since most CPUs are very slow in bfloat16."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    windows = json.loads((inputs / "tokens.json").read_text())
    return (
        AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32),
        AutoTokenizer.from_pretrained(source),
        windows,
    )


def mlx_lm(source: Path, _inputs: Path, output: Path, recipe: str) -> None:
    from mlx_lm.convert import convert

    convert(str(source), str(output), quantize=True, q_bits=4, q_group_size=64, quant_predicate=recipe or None)


def jang(source: Path, _inputs: Path, output: Path, profile: str) -> None:
    from jang_tools.convert import convert_model

    convert_model(source, output, target_bits=4, profile=profile)


def axquant(source: Path, _inputs: Path, output: Path, bpw: str) -> None:
    """AXQuant plans for any model but converts only its own families, so mlx-lm carries the plan out."""
    from mlx_lm.convert import convert

    analysis, plan = f"{output}.analysis.json", f"{output}.plan.json"
    groups, priors = ["--candidate-group-sizes", "32,64"], ["--allow-unmeasured", "--allow-legacy-4bit"]
    for step in (
        ["analyze", "--model", source, "--profile", "general", *groups, "--output", analysis],
        ["plan", "--sensitivity", analysis, "--target-bpw", bpw, *groups, *priors, "--output", plan],
    ):
        subprocess.run([sys.executable, "-m", "axquant", *map(str, step)], check=True)
    schemes = {
        entry["module_path"]: {"bits": entry["bits"], "group_size": entry["group_size"]}
        for entry in json.loads(Path(plan).read_text())["assignments"]
        if entry["method"] == "affine"
    }
    convert(str(source), str(output), quantize=True, quant_predicate=lambda path, _module: schemes.get(path, False))


def imatrix(_source: Path, inputs: Path, output: Path, _setting: str) -> None:
    """Make llama.cpp's importance matrix. It takes text, so it gets the windows decoded."""
    length = len(json.loads((inputs / "tokens.json").read_text())[0])
    output.mkdir()
    files = ["-m", inputs / "float/model.gguf", "-f", inputs / "tokens.txt", "-o", output / "imatrix.gguf"]
    subprocess.run(["llama-imatrix", *files, "-c", str(length), "-t", str(os.cpu_count()), "--no-ppl"], check=True)


def llama_cpp(_source: Path, inputs: Path, output: Path, preset: str) -> None:
    output.mkdir()
    files = [output.parent / "imatrix/imatrix.gguf", inputs / "float/model.gguf", output / "model.gguf"]
    subprocess.run(["llama-quantize", "--imatrix", *files, preset], check=True)


def auto_round(source: Path, inputs: Path, output: Path, setting: str) -> None:
    """Run AutoRound. `setting` is ITERATIONSxBATCH."""
    import torch
    from auto_round import AutoRound

    model, tokenizer, windows = _model(source, inputs)
    data = {
        "dataset": [torch.tensor([window]) for window in windows],
        "nsamples": len(windows),
        "seqlen": len(windows[0]),
    }
    scheme = {"bits": 4, "group_size": 64, "sym": True}
    iterations, batch = map(int, setting.split("x"))
    tuner = AutoRound(model, tokenizer, iters=iterations, batch_size=batch, amp=False, **scheme, **data)
    tuner.quantize_and_save(f"{output}.saved", format="auto_round:auto_gptq")
    next(Path(f"{output}.saved").rglob("config.json")).parent.rename(output)
    _narrow(source, output)


def llm_compressor(source: Path, inputs: Path, output: Path, _setting: str) -> None:
    from llmcompressor.modifiers.quantization import GPTQModifier

    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 64}
    recipe = GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"])
    _oneshot(source, inputs, output, [recipe])
    _narrow(source, output)


def llm_compressor_preset(source: Path, inputs: Path, output: Path, setting: str) -> None:
    """`setting` is a preset and any of smooth, awq, imatrix and gptq, joined by +. Its floats stay in float32."""
    import torch
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
    from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier

    torch.set_flush_denormal(True)
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"  # what its users calibrate in, and twice as fast on a CPU
    preset, *steps = setting.split("+")
    observer = "nvfp4_expanded_imatrix" if "NVFP4" in preset else "imatrix_mse"
    options = {"weight_observer": observer} if "imatrix" in steps else {}
    recipe = [SmoothQuantModifier(smoothing_strength=0.5 if "NVFP4" in preset else 0.8)] if "smooth" in steps else []
    recipe += [AWQModifier()] if "awq" in steps else []
    rounding = GPTQModifier if "gptq" in steps else QuantizationModifier
    _oneshot(
        source, inputs, output, [*recipe, rounding(targets="Linear", scheme=preset, ignore=["lm_head"], **options)]
    )


def _oneshot(source: Path, inputs: Path, output: Path, recipe: list[Any]) -> None:
    from datasets import Dataset
    from llmcompressor import oneshot

    model, tokenizer, windows = _model(source, inputs)
    data = Dataset.from_dict({"input_ids": windows, "attention_mask": [[1] * len(window) for window in windows]})
    sizes = {"max_seq_length": len(windows[0]), "num_calibration_samples": len(windows)}
    oneshot(model=model, processor=tokenizer, dataset=data, recipe=recipe, **sizes)
    model.save_pretrained(output, save_compressed=True)
    tokenizer.save_pretrained(output)


def gptqmodel(source: Path, inputs: Path, output: Path, _setting: str) -> None:
    os.environ["GPTQMODEL_CPU_WORKERS"] = str(max(2, (os.cpu_count() or 1) // 2))  # it fails to start with one
    os.chdir(output.parent)  # it writes logs to the working directory
    import torch
    from gptqmodel import GPTQModel, QuantizeConfig

    settings = QuantizeConfig(bits=4, group_size=64, offload_to_disk=False)
    model = GPTQModel.load(str(source), settings, dtype=torch.float32)
    windows = json.loads((inputs / "tokens.json").read_text())
    model.quantize([{"input_ids": window, "attention_mask": [1] * len(window)} for window in windows])
    model.save(str(output))
    _narrow(source, output)


def _narrow(source: Path, output: Path) -> None:
    """A peer is not charged for running in float32: its floats go back to 16 bits, and a tied table is stored once."""
    import torch
    from safetensors.torch import load_file, save_file

    tied = json.loads((source / "config.json").read_text()).get("tie_word_embeddings")
    for file in output.glob("*.safetensors"):
        tensors = {name: t.clone() for name, t in load_file(file).items() if not (tied and name == "lm_head.weight")}
        for name in (name for name, tensor in tensors.items() if tensor.dtype == torch.float32):
            tensors[name] = tensors[name].to(torch.float16 if "scale" in name else torch.bfloat16)
        save_file(tensors, file, {"format": "pt"})


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(Path, sys.argv[2:5]), sys.argv[5])
