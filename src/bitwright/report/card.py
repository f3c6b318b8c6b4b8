"""The model card. It gets uploaded, so it holds no local path, and no name can become markup in it."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from bitwright.allocate.plan import PLAN_FILE, Plan, SourceRecord
from bitwright.errors import BitwrightError
from bitwright.model.roles import Role
from bitwright.pipeline.manifest import MANIFEST_FILE, Manifest
from bitwright.report.comparison import figure_rows, how_scored, scored_on
from bitwright.report.html.output import REPORT_FILE
from bitwright.report.statements import caveats, evidence_of, memory_of, rounding_of
from bitwright.sizes import format_size
from bitwright.store.layout import Checkpoint
from bitwright.store.locate import HUB_ID
from bitwright.textfiles import decode_text

CARD_FILE = "README.md"

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.{0,100000}?)\n---", re.DOTALL)
_INHERITED = {
    "license": r"[\w.+-]{1,100}",
    "license_name": r"[\w.+ -]{1,100}",
    "license_link": r"https?://\w[\w.,:/%#?=&@+~-]{0,500}|(\./)?\w[\w./+-]{0,200}",  # a web page, or a file
}
_FLAGS = {"pins": "--set"}
_LIBRARIES = {"mlx": "mlx", "jang": "mlx", "autoround": "transformers", "compressed-tensors": "transformers"}
_TRANSFORMERS = 'python -c \'import transformers; print(transformers.pipeline("{task}", ".")({text}"Hello"))\''
_INSTALL = {
    "mlx": "pip install mlx-lm",
    "mlx-vlm": "pip install mlx-vlm",
    "jang": "pip install vmlx",
    "autoround": "pip install transformers accelerate auto-round",
    "compressed-tensors": "pip install transformers accelerate compressed-tensors",
    "vLLM": "pip install vllm",
}
_RUN = {
    "mlx": 'mlx_lm.generate --model . --prompt "Hello"',
    "mlx-vlm": 'mlx_vlm.generate --model . --image picture.png --prompt "Describe this."',
    "jang": "vmlx serve .",
    **dict.fromkeys(("autoround", "compressed-tensors"), "{transformers}\n# or: vllm serve ."),
    "gguf": "llama-cli -m model.gguf",
    "cactus": "# On ARM, build the engine's graphs first. Never add --reconvert, which deletes these weights.\n"
    "cactus convert {source} .",
}
#: All but what is never markup. A colon is markup in a link, and so is the dot after www.
_MARKUP = re.compile(r"[^A-Za-z0-9 .,/%;:'()-]|:(?! )|(?<=www)\.", re.IGNORECASE | re.ASCII)


def command_line(verb: str, source: SourceRecord, options: Mapping[str, Any]) -> str:
    words = ["bitwright", verb, _argument(f"{source.name}@{source.revision}" if source.revision else source.name)]
    for name, given in {"adapter": source.adapter if source.adapter != source.name else None, **options}.items():
        flag = _FLAGS.get(name, f"--{name.replace('_', '-')}")
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is not None and value is not False:
                words += [flag] if value is True else [flag, str(value)]
    return shlex.join([*words, "-o", "OUT"])


def inherited_terms(checkpoint: Checkpoint) -> dict[str, Any]:
    """The licence in the source's own card. A card that cannot be read gives none."""
    try:
        found = _FRONT_MATTER.match(decode_text(checkpoint.store.read(CARD_FILE) or b"", CARD_FILE))
        front = yaml.load(found[1], yaml.BaseLoader) if found else None
    except (BitwrightError, yaml.YAMLError, RecursionError):
        return {}
    terms = {}
    for key, pattern in _INHERITED.items():
        value = front.get(key) if isinstance(front, dict) else None
        parts = value if isinstance(value, list) else [value]
        if all(isinstance(part, str) and re.fullmatch(pattern, part) for part in parts):
            terms[key] = value
    return terms


def model_card(
    plan: Plan, manifest: Manifest, command: str, terms: Mapping[str, Any], notes: Sequence[str] = ()
) -> str:
    source, kind = manifest.source, manifest.format
    sees = kind != "gguf" and any(tensor.role is Role.VISION for tensor in plan.tensors)
    task = "image-text-to-text" if sees else "text-generation"
    base = HUB_ID.match(source.adapter or source.name)
    front = {
        **({"base_model": base[0], "base_model_relation": "quantized"} if base else {}),
        **terms,
        **({"library_name": _LIBRARIES[kind]} if kind in _LIBRARIES else {}),
        "pipeline_tag": task,
        "tags": ["bitwright", "quantized", kind],
    }
    loader = "mlx-vlm" if sees and kind == "mlx" else kind
    run = _RUN[loader].format(
        source=shlex.quote(_argument(source.name)), transformers=_TRANSFORMERS.format(task=task, text="text=" * sees)
    )
    install = _INSTALL.get(loader)
    if plan.memory and plan.memory.command:
        run, install = plan.memory.command, _INSTALL.get(plan.memory.runtime or "", install)
    pinned = f" at revision {_escaped(source.revision)}" if source.revision else ""
    pinned += f" with the adapter {_escaped(source.adapter)} merged in" if source.adapter else ""
    paragraphs = [
        f"---\n{yaml.safe_dump(front, sort_keys=False)}---",
        f"# {_escaped(source.name)}, {manifest.bpw:.2f} bits per weight, {kind}",
        f"A quantization of {_escaped(source.name)}{pinned}, in {format_size(manifest.bytes)}. "
        "The original's licence and terms apply.",
        *_measured(manifest),
        *map(_escaped, caveats(plan, manifest)),
        "## Running it\n\nIn this folder:",
        _code(f"{install}\n{run}" if install else run),
        _escaped(memory_of(plan)),
        *map(_escaped, notes),
        "## How it was made",
        _code(command),
        _escaped(f"{evidence_of(plan)} {rounding_of(manifest)}".strip()),
        f"Bitwright {manifest.software['bitwright']} wrote `{PLAN_FILE}`, which has each tensor's scheme, and "
        f"`{MANIFEST_FILE}`, which has what became of it. `{REPORT_FILE}` shows both.",
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _measured(manifest: Manifest) -> list[str]:
    if not (comparison := manifest.comparison):
        return ["It was not compared with the original."]
    rows = "".join(f"\n| {title} | {value} |" for title, value in figure_rows(comparison.artifacts))
    return [
        "## What was lost",
        f"Measured against {_escaped(comparison.source)}, {scored_on(comparison)}. {how_scored(comparison)} "
        "KL is in nats per token, and lower is closer. No task was run.",
        f"| Figure | Value |\n|---|---|{rows}",
    ]


def _argument(name: str) -> str:
    """A folder's name must not be taken for an option."""
    return f"./{name}" if name.startswith("-") else name


def _escaped(text: str) -> str:
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};" if found[0].isprintable() else " ", text)


def _code(text: str) -> str:
    """Indented, since a fence could be closed from within."""
    return "\n".join(f"    {''.join(c if c.isprintable() else ' ' for c in line)}" for line in text.split("\n"))
