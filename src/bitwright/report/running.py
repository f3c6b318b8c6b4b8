"""Build the commands that run an output. A runtime gets one only where we expect it to load the files."""

import shlex

from bitwright.formats.gguf.drafter import drafter_files
from bitwright.formats.hf.vllm import TRANSFORMERS, VLLM, serve_command
from bitwright.model.graph.roles import Role
from bitwright.pipeline.quantized import Quantized

_TEXT, _PICTURES = "text-generation", "image-text-to-text"
_QUANTIZERS = {"autoround": "auto-round", "compressed-tensors": "compressed-tensors"}


def run_lines(result: Quantized, modelfile: str) -> list[str]:
    """Return the lines of shell that install a runtime and run the output, in the folder of its weights."""
    kind = result.manifest.format
    if kind == "gguf":
        return _in_llama_cpp(result) + _in_ollama(result, modelfile)
    if kind == "mlx":
        return _in_mlx(result)
    if kind == "jang":
        return _in_vmlx(result)
    if kind == "cactus":
        return [
            "# On ARM, build the engine's graphs first. Never add --reconvert, which deletes these weights.",
            f"cactus convert {shlex.quote(as_argument(result.manifest.source.name))} .",
        ]
    served = _in_vllm(result)
    loaded = _in_transformers(result)
    return [*served, "# or, in Transformers:", *loaded] if served and loaded else served + loaded


def drafting_of(result: Quantized) -> str:
    """Return a sentence on how llama.cpp drafts with the output's multi-token-prediction file, if it has one."""
    if drafters := drafter_files(result.files):
        return f"To draft with its multi-token-prediction block, add `-md {drafters[0]} --spec-type draft-mtp`."
    return ""


def task_of(result: Quantized) -> str:
    """Return the output's `pipeline_tag`."""
    has_tower = any(tensor.role is Role.VISION for tensor in result.plan.tensors)
    return _PICTURES if has_tower and (result.manifest.format != "gguf" or result.projector) else _TEXT


def as_argument(name: str) -> str:
    """Return a folder's name so that no program takes it for an option."""
    return f"./{name}" if name.startswith("-") else name


def _command(result: Quantized, usual: str) -> str:
    """Return the command that `--fit` planned for, which has the needed flags already, or else the usual one."""
    memory = result.plan.memory
    if memory and memory.command:
        return memory.command
    return " ".join([usual, *map(shlex.quote, result.manifest.run_flags)])


def _in_llama_cpp(result: Quantized) -> list[str]:
    if "llama.cpp" in result.manifest.cautions:
        return []
    command = _command(result, f"llama-cli -m {result.model_files[0]}")
    return [f"{command} --mmproj {result.projector}" if result.projector else command]


def _in_ollama(result: Quantized, modelfile: str) -> list[str]:
    if "Ollama" in result.manifest.cautions:
        return []
    lines = ["# or, in Ollama:"]
    cache = result.plan.kv_cache
    if cache and cache.default_bits < 16:  # it is a setting of the server, which no Modelfile can make
        lines.append(f"OLLAMA_FLASH_ATTENTION=1 OLLAMA_KV_CACHE_TYPE=q{cache.default_bits}_0 ollama serve &")
    return [*lines, f"ollama create my-model -f {modelfile} && ollama run my-model"]


def _in_mlx(result: Quantized) -> list[str]:
    """The manifest lists the loaders that take the model, with the usual one first."""
    sees = task_of(result) == _PICTURES
    loader = next(iter(result.manifest.requirements), "mlx-vlm" if sees else "mlx-lm")
    prompt = '--image picture.png --prompt "Describe this."' if sees and loader == "mlx-vlm" else '--prompt "Hello"'
    command = f"{loader.replace('-', '_')}.generate --model . {prompt}"
    memory = result.plan.memory
    if memory and memory.runtime:
        loader = memory.runtime
    return [f"pip install {loader}", _command(result, command)]


def _in_vmlx(result: Quantized) -> list[str]:
    """vMLX runs routed experts only with an older mlx-lm than it would install."""
    has_experts = any(tensor.role is Role.EXPERT for tensor in result.plan.tensors)
    install = "pip install vmlx 'mlx-lm<0.32'" if has_experts else "pip install vmlx"
    return [install, _command(result, "vmlx serve .")]


def _in_vllm(result: Quantized) -> list[str]:
    if VLLM in result.manifest.cautions:
        return []
    return ["pip install vllm", _command(result, serve_command(result.plan.options))]


def _in_transformers(result: Quantized) -> list[str]:
    """The memory that `--fit` counts is vLLM's, so Transformers is then offered only in its place."""
    cautions = result.manifest.cautions
    if TRANSFORMERS in cautions or (result.plan.memory and VLLM not in cautions):
        return []
    task = task_of(result)
    argument = '"Hello"' if task == _TEXT else 'text="Hello"'
    return [
        f"pip install transformers accelerate {_QUANTIZERS[result.manifest.format]}",
        f'python -c \'import transformers; print(transformers.pipeline("{task}", ".")({argument}))\'',
    ]
