"""Build the commands that run an output. A runtime gets one only where we expect it to load the files."""

import json
import shlex
from pathlib import Path
from typing import NamedTuple

from bitwright.formats.gguf.drafter import drafter_files, stem_of
from bitwright.formats.gguf.ollama.modelfile import MODELFILE, WITH_TOWERS, model_name
from bitwright.formats.gguf.ollama.releases import is_early_release_installed
from bitwright.formats.gguf.preset_names import is_preset
from bitwright.formats.hf.vllm import serve_command, sglang_command
from bitwright.formats.targets import LLAMA_CPP, LM_STUDIO, MLX_LM, MLX_VLM, OLLAMA, SGLANG, TRANSFORMERS, VLLM, VMLX
from bitwright.model.graph.roles import Role
from bitwright.pipeline.quantized import Quantized
from bitwright.store.readout import Task

_TEXT, _PICTURES = "text-generation", "image-text-to-text"
#: For each task: the program of llama.cpp that serves it, and what follows the model's file.
_IN_LLAMA_CPP = {
    Task.GENERATION: "llama-cli -m {}",
    Task.EMBEDDING: "llama-server -m {} --embeddings",
    Task.RANKING: "llama-server -m {} --reranking",
    Task.CLASSIFICATION: "llama-embedding -m {} --pooling rank --embd-normalize -1 -p Hello",
}
#: The same in Sentence Transformers: its class, and the call that tries a model.
_IN_SENTENCE_TRANSFORMERS: dict[str, tuple[str, str]] = {
    Task.EMBEDDING: ("SentenceTransformer", 'encode("Hello")'),
    Task.RANKING: ("CrossEncoder", 'rank("capital of France", ["Paris is in France.", "Hello"])'),
}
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


class Command(NamedTuple):
    """A line of shell that runs an output from the current folder."""

    runtime: str
    line: str


def first_command(result: Quantized) -> Command | None:
    """Return how to start an output in the runtime that `--to` named, or else in its format's usual one."""
    runtime = result.plan.options.runtime or _usual_runtime(result)
    # A GGUF rung of a ladder is named by its file, which lies beside those of the other rungs.
    is_rung = result.manifest.format == "gguf" and result.output.name in result.files
    folder = result.output.parent if is_rung else result.output
    if runtime is None:
        return None
    if runtime == OLLAMA:
        return Command(runtime, _start_in_ollama(result, folder, is_rung))
    place = as_argument(str(folder))
    if runtime == TRANSFORMERS:
        return Command(runtime, f"python -c {shlex.quote(_in_python(task_of(result), place))}")

    def from_outside(word: str) -> str:
        if word in result.files:
            return as_argument(str(folder / word))
        return place if word == "." else word

    return Command(runtime, shlex.join(map(from_outside, shlex.split(_start_in_folder(result, runtime)))))


def hub_lines(result: Quantized, repository: str) -> list[str]:
    """Return the lines of shell that run an output straight from its repository on the Hub."""
    if result.manifest.format == "gguf":
        return _from_hub_as_gguf(result, repository)
    runtime = result.plan.options.runtime or _usual_runtime(result)
    if runtime is None:
        return []
    if runtime == TRANSFORMERS:
        return [f"python -c {shlex.quote(_in_python(task_of(result), repository))}"]
    return [shlex.join(repository if word == "." else word for word in shlex.split(_start_in_folder(result, runtime)))]


def _from_hub_as_gguf(result: Quantized, repository: str) -> list[str]:
    """Both runtimes pick a file by a tag in its name, and fetch the towers themselves. Ollama takes no split file."""
    file = result.model_files[0]
    tag = stem_of(file).rpartition("-")[2]
    lines = []
    if LLAMA_CPP not in result.manifest.cautions:
        words = shlex.split(_command(result, _IN_LLAMA_CPP[result.manifest.source.task].format(file)))
        place = words.index("-m")
        lines.append(shlex.join([*words[:place], "-hf", f"{repository}:{tag}", *words[place + 2 :]]))
    if _in_ollama(result, MODELFILE) and len(result.model_files) == 1:
        lines.append(f"ollama run hf.co/{repository}:{tag if is_preset(tag) else file}{_ollama_input(result)}")
    return lines


def _usual_runtime(result: Quantized) -> str | None:
    manifest = result.manifest
    by_format = {"gguf": (LLAMA_CPP,), "mlx": (_mlx_loader(result),), "jang": (VMLX,), "cactus": ()}
    runtimes = by_format.get(manifest.format, (VLLM, TRANSFORMERS) if _generates(result) else (TRANSFORMERS, VLLM))
    return next((runtime for runtime in runtimes if runtime not in manifest.cautions), None)


def _start_in_folder(result: Quantized, runtime: str) -> str:
    """Return the command that starts a chat or a server, when it is run in the folder of the weights."""
    if runtime == LLAMA_CPP:
        return _in_llama_cpp(result)[0]
    if runtime == LM_STUDIO:
        return f"lms import --copy {result.model_files[0]}"
    if runtime == SGLANG:
        command = sglang_command(result.plan.options, result.manifest.cautions.get(SGLANG, ""))
        return command if _generates(result) else f"{command} --is-embedding"
    usual = {VLLM: serve_command(result.plan.options), VMLX: "vmlx serve ."}
    return _command(result, usual.get(runtime) or f"{runtime.replace('-', '_')}.chat --model .")


def _start_in_ollama(result: Quantized, folder: Path, is_rung: bool) -> str:
    stem = result.output.stem if is_rung else result.output.absolute().name
    modelfile = f"{stem}.{MODELFILE}" if is_rung else MODELFILE
    if (folder / f"{modelfile}{WITH_TOWERS}").exists() and not is_early_release_installed():
        modelfile += WITH_TOWERS
    name = model_name(stem)
    path = shlex.quote(as_argument(str(folder / modelfile)))
    return f"ollama create {name} -f {path} && ollama run {name}{_ollama_input(result)}"


def drafting_of(result: Quantized) -> str:
    """Return a sentence on how llama.cpp drafts with the output's multi-token-prediction file, if it has one."""
    if drafters := drafter_files(result.files):
        return f"To draft with its multi-token-prediction block, add `-md {drafters[0]} --spec-type draft-mtp`."
    return ""


def task_of(result: Quantized) -> str:
    """Return the output's `pipeline_tag`."""
    if not _generates(result):
        return str(result.manifest.source.task)
    roles = {tensor.role for tensor in result.plan.tensors}
    sees = Role.VISION in roles
    if result.manifest.format == "gguf":  # The plan lacks the towers of an mmproj file that was copied.
        sees = bool(result.projector) and (sees or Role.AUDIO not in roles)
    return _PICTURES if sees else _TEXT


def _generates(result: Quantized) -> bool:
    return result.manifest.source.task is Task.GENERATION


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
    if LLAMA_CPP in result.manifest.cautions:
        return []
    command = _command(result, _IN_LLAMA_CPP[result.manifest.source.task].format(result.model_files[0]))
    return [f"{command} --mmproj {result.projector}" if result.projector else command]


def _in_ollama(result: Quantized, modelfile: str) -> list[str]:
    is_placed = result.plan.memory and result.plan.memory.host  # Ollama cannot be told where experts go.
    if OLLAMA in result.manifest.cautions or is_placed:
        return []
    lines = ["# or, in Ollama:"]
    cache = result.plan.kv_cache
    if cache and cache.default_bits < 16:  # it is a setting of the server, which no Modelfile can make
        lines.append(f"OLLAMA_FLASH_ATTENTION=1 OLLAMA_KV_CACHE_TYPE=q{cache.default_bits}_0 ollama serve &")
    return [*lines, f"ollama create my-model -f {modelfile} && ollama run my-model{_ollama_input(result)}"]


def _ollama_input(result: Quantized) -> str:
    """Ollama starts a chat with a model that generates, and needs a text to give an embedder."""
    return "" if _generates(result) else " Hello"


def _mlx_loader(result: Quantized) -> str:
    """The manifest lists the loaders that take the model, with the usual one first."""
    memory = result.plan.memory
    if memory and memory.runtime:
        return memory.runtime
    return next(iter(result.manifest.requirements), MLX_VLM if task_of(result) == _PICTURES else MLX_LM)


def _in_mlx(result: Quantized) -> list[str]:
    loader = _mlx_loader(result)
    sees = task_of(result) == _PICTURES and loader == MLX_VLM
    prompt = '--image picture.png --prompt "Describe this."' if sees else '--prompt "Hello"'
    return [f"pip install {loader}", _command(result, f"{loader.replace('-', '_')}.generate --model . {prompt}")]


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
    library = "sentence-transformers" if task_of(result) in _IN_SENTENCE_TRANSFORMERS else "transformers"
    return [
        f"pip install {library} accelerate {_QUANTIZERS[result.manifest.format]}",
        f"python -c {shlex.quote(_in_python(task_of(result), '.'))}",
    ]


def _in_python(task: str, folder: str) -> str:
    """Return a program that loads a folder in Transformers, and prints what it makes of a greeting."""
    if task in _IN_SENTENCE_TRANSFORMERS:
        kind, call = _IN_SENTENCE_TRANSFORMERS[task]
        return f"from sentence_transformers import {kind}; print({kind}({json.dumps(folder)}).{call})"
    argument = 'text="Hello"' if task == _PICTURES else '"Hello"'
    return f'import transformers; print(transformers.pipeline("{task}", {json.dumps(folder)})({argument}))'
