"""The model card. It gets uploaded, so it holds no local path, and no name can become markup in it."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from bitwright.allocate.plan import PLAN_FILE, Plan, SourceRecord
from bitwright.errors import BitwrightError
from bitwright.model.roles import TOWERS
from bitwright.pipeline.manifest import MANIFEST_FILE, Manifest
from bitwright.report.comparison import figure_rows, scored_on
from bitwright.report.html.output import REPORT_FILE
from bitwright.report.plan import evidence_of
from bitwright.sizes import format_size
from bitwright.store.layout import Checkpoint
from bitwright.store.locate import HUB_ID
from bitwright.textfiles import decode_text

CARD_FILE = "README.md"

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.{0,100000}?)\n---", re.DOTALL)
_INHERITED = {
    "license": r"[\w.+-]{1,100}",
    "license_name": r"[\w.+ -]{1,100}",
    "license_link": r"[\w.:/%#?=&+~-]{1,500}",
}
_FLAGS = {"pins": "--set"}
_LIBRARIES = {"mlx": "mlx", "jang": "mlx", "autoround": "transformers", "compressed-tensors": "transformers"}
_TRANSFORMERS = 'python -c \'import transformers; print(transformers.pipeline("{task}", ".")({text}"Hello"))\''
_RUN = {
    "mlx": 'pip install mlx-lm\nmlx_lm.generate --model . --prompt "Hello"',
    "mlx-vlm": 'pip install mlx-vlm\nmlx_vlm.generate --model . --image picture.png --prompt "Describe this."',
    "jang": "pip install vmlx\nvmlx serve .",
    "autoround": "pip install transformers accelerate auto-round\n{transformers}\n# or: vllm serve .",
    "compressed-tensors": "pip install transformers accelerate compressed-tensors\n{transformers}\n# or: vllm serve .",
    "gguf": "llama-cli -m model.gguf",
    "cactus": "# On ARM, build the engine's graphs first. Never add --reconvert, which deletes these weights.\n"
    "cactus convert {source} .",
}


def command_line(verb: str, source: SourceRecord, options: Mapping[str, Any]) -> str:
    words = ["bitwright", verb, f"{source.name}@{source.revision}" if source.revision else source.name]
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
    sees = kind != "gguf" and any(tensor.role in TOWERS for tensor in plan.tensors)
    task = "image-text-to-text" if sees else "text-generation"
    base = HUB_ID.fullmatch(source.adapter or source.name)
    front = {
        **({"base_model": base[0], "base_model_relation": "quantized"} if base else {}),
        **terms,
        **({"library_name": _LIBRARIES[kind]} if kind in _LIBRARIES else {}),
        "pipeline_tag": task,
        "tags": ["bitwright", "quantized", kind],
    }
    run = _RUN["mlx-vlm" if sees and kind == "mlx" else kind].format(
        source=shlex.quote(source.name), transformers=_TRANSFORMERS.format(task=task, text="text=" * sees)
    )
    pinned = f" at revision {_escaped(source.revision)}" if source.revision else ""
    pinned += f" with the adapter {_escaped(source.adapter)} merged in" if source.adapter else ""
    paragraphs = [
        f"---\n{yaml.safe_dump(front, sort_keys=False)}---",
        f"# {_escaped(source.name)}, {manifest.bpw:.2f} bits per weight, {kind}",
        f"A quantization of {_escaped(source.name)}{pinned}, in {format_size(manifest.bytes)}. "
        "The original's licence and terms apply.",
        *_measured(manifest),
        "## Running it\n\nIn this folder:",
        _code(run),
        *map(_escaped, notes),
        "## How it was made",
        _code(command),
        f"{_escaped(evidence_of(plan))} Bitwright {manifest.software['bitwright']} wrote `{PLAN_FILE}`, which has each "
        f"tensor's scheme, and `{MANIFEST_FILE}`, which has what became of it. `{REPORT_FILE}` shows both.",
    ]
    return "\n\n".join(paragraphs) + "\n"


def _measured(manifest: Manifest) -> list[str]:
    if not (comparison := manifest.comparison):
        return ["It was not compared with the original."]
    rows = "".join(f"\n| {title} | {value} |" for title, value in figure_rows(comparison.artifacts))
    return [
        "## What was lost",
        f"These files were run beside the original {scored_on(comparison)}. "
        "KL is in nats per token, and lower is closer. No task was run.",
        f"| Figure | Value |\n|---|---|{rows}",
    ]


def _escaped(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9 .,/-]", lambda found: f"&#{ord(found[0])};" if found[0].isprintable() else " ", text)


def _code(text: str) -> str:
    """Indented, since a fence could be closed from within."""
    return "\n".join(f"    {''.join(c if c.isprintable() else ' ' for c in line)}" for line in text.split("\n"))
