"""The names under which results are saved. Each is a hash of everything that its result depends on.

A work folder finds a result by its key, so a changed input simply leads to another name. A ladder keeps one hash for
each thing that its rungs share, so that it can say which has changed.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache
from importlib.metadata import version

import numpy as np
import torch

from bitwright.allocate.plan import CalibrationRecord
from bitwright.calibrate.windows import Windows
from bitwright.formats.base import Format
from bitwright.formats.gguf.convert.template import FromFloatGguf
from bitwright.formats.gguf.format import Gguf
from bitwright.measure.passes import METHOD
from bitwright.pipeline.request import Request
from bitwright.pipeline.source import Source
from bitwright.store.layout import SINGLE

#: What a ladder calls the source's small files.
SIDE_FILES = "tokenizer, template, generation config or licence"

_SOFTWARE = ("bitwright", "torch", "transformers", "numba")
#: The endings of the files that say how text is split into tokens.
_SPLITTING_FILES = ("tokenizer.json", "merges.txt", ".model")


def software() -> dict[str, str]:
    """Return the versions of the packages that can change a result."""
    return {package: _version(package) for package in _SOFTWARE}


@cache  # Reading a package's metadata takes milliseconds.
def _version(package: str) -> str:
    return version(package)


def _key(source: Source, *settings: object) -> str:
    """Hash the settings with what every saved result depends on: the model's files, transforms and readout."""
    others: list[object] = [transform.name for transform in source.transforms]
    if readout := source.inventory.readout:
        others += [readout.model_dump(), *(source.side_file_hashes.get(f"{d.folder}/{SINGLE}") for d in readout.dense)]
    return hashlib.sha256(json.dumps([source.record.sha256, *settings, *others]).encode()).hexdigest()[:20]


def model(source: Source) -> str:
    """Return the hash of the model alone."""
    return _key(source)


def written_text(source: Source, purpose: str, shape: Sequence[int], seed: int) -> str:
    """Name text that the model wrote. Its prompts come from the template, and a stop token ends a passage."""
    tokenizer = source.tokenizer
    rules = {name: digest for name, digest in source.side_file_hashes.items() if name.endswith(_SPLITTING_FILES)}
    return _key(source, "text", purpose, shape, seed, tokenizer.fingerprint, sorted(tokenizer.stops), rules)


def released_text(source: Source, purpose: str, shape: Sequence[int], seed: int) -> str:
    """Name text that the model wrote as releases 0.3.0 and 0.5.0 did, so that their saved tokens are found."""
    purposes = [] if purpose == "default" else [purpose]
    return _key(source, *purposes, shape, seed, source.tokenizer.fingerprint)


def measured(source: Source, windows: Windows, seed: int, precision: torch.dtype, *, integers: bool = False) -> str:
    """Name the folder of the Hessians. The seed draws the gradient's probes."""
    narrowed = [] if precision == torch.float32 else [str(precision)]
    if integers:
        narrowed.append(str(torch.int8))
    return f"measured-{_key(source, windows.sha256, windows.calibration.shape[1], seed, *narrowed)}"


def probed(source: Source, windows: Windows) -> str:
    """Name the folder of the largest activations, for a job that measures nothing else."""
    return f"observed-{_key(source, 'ranges', windows.sha256)}"


def observed(source: Source, measured_folder: str | None, cached: Sequence[str]) -> str:
    """Name the folder of the samples of activations. `cached` has a weight of each attention whose cache is watched."""
    return f"observed-{_key(source, measured_folder, cached, software())}"


def traced(source: Source, windows: str) -> str:
    """Name the file of the source's side of a comparison on these windows."""
    return f"traced-{_key(source, windows, software())}.safetensors"


def validated(source: Source, measured_folder: str) -> str:
    """Name the folder of validation's trials. Like prices they are predicted losses, but they serve every format."""
    return f"priced-{_key(source, measured_folder, METHOD, software(), 'validated')}"


def solved(kind: str, source: Source, target: Format, measured_folder: str | None, *settings: object) -> str:
    """Name a folder of `priced` or `rounded` pieces. The settings are what else the solver was given."""
    options = target.options.model_dump(exclude={"refit"})
    if options["hardware"] == "cpu":  # That changes only which of the priced schemes are chosen.
        options["hardware"] = None
    if isinstance(target, Gguf):  # So does its runtime.
        options.pop("runtime", None)
    storage = (target.name, options, str(target.scale_dtype), _layout(target), _donor(target))
    return f"{kind}-{_key(source, measured_folder, METHOD, software(), storage, *settings)}"


def piece(*task: object) -> str:
    """Name one task's result within a folder of priced or rounded pieces."""
    return hashlib.sha256(repr(task).encode()).hexdigest()[:20]


def trial(source: Source) -> str:
    """Name the folder in which `--max-kl` writes a size to try it."""
    return f"rounded-{_key(source, 'trial')}"


def baseline(source: Source) -> str:
    """Name the folder in which `--baseline` has another tool write its files."""
    return f"rounded-{_key(source, 'baseline', source.side_file_hashes)}"


def ladder_options(request: Request) -> dict[str, str]:
    """Return a hash of each option that a ladder's rungs share, by its flag."""
    settings = request.settings
    options = {"to": request.format.name, **asdict(request.rungs[0]), **request.options.model_dump()}
    options |= {key: getattr(request.labels, key) for key in ("name", "base_model", "split")}
    options |= {"effort": settings.effort, "tokens": settings.tokens, "seed": settings.seed}
    options["imatrix"] = settings.imatrix and settings.imatrix.sha256
    options["save_imatrix"] = settings.saves_imatrix
    options["baseline"] = settings.has_baseline
    options["set"] = options.pop("pins")
    options.pop("runtime", None)  # Each rung's card says where it runs.
    del options["like"], options["bpw"], options["host_memory"]
    return _hash_each({f"--{name.replace('_', '-')}": value for name, value in options.items()})


def ladder_inputs(source: Source, target: Format, *, corrects: bool, distils: bool) -> dict[str, str]:
    """Return a hash of each file that a ladder's rungs are made from, and of the steps that there was room for."""
    return _hash_each(
        {
            "MODEL": source.record.sha256,
            SIDE_FILES: source.side_file_hashes,
            "file for --metadata-from": _donor(target),
            "converter from --llama-cpp": _layout(target),
            "--precision": source.resources.precision,
            "--max-memory or --max-disk, which decide the steps of max effort": (corrects, distils),
        }
    )


def ladder_text(calibration: CalibrationRecord | None) -> dict[str, str]:
    """Return a hash of the calibration tokens that a ladder's rungs share."""
    return _hash_each({"--calibration": calibration and calibration.sha256})


def _hash_each(ingredients: Mapping[str, object]) -> dict[str, str]:
    encoded = {name: json.dumps(value, sort_keys=True).encode() for name, value in ingredients.items()}
    return {name: hashlib.sha256(data).hexdigest()[:16] for name, data in encoded.items()}


def _donor(target: Format) -> list[str] | None:
    """Hash the metadata of the `--metadata-from` file, since another file may lie at its path tomorrow."""
    if isinstance(target, Gguf) and isinstance(target.description, FromFloatGguf):
        return [part.header_sha256 for part in target.description.donor.parts.values()]
    return None


def _layout(target: Format) -> str | None:
    """Hash where a GGUF holds each matrix's rows and columns, which another converter may decide otherwise."""
    if not isinstance(target, Gguf):
        return None
    digest = hashlib.sha256(target.layout.architecture.encode())
    for name, places in sorted(target.layout.places.items()):
        for place in places:
            digest.update(repr((name, place.key, place.stored.kind, place.part.factor, place.part.padding)).encode())
            for indices in (place.part.rows, place.part.columns):
                digest.update(indices.tobytes() if isinstance(indices, np.ndarray) else repr(indices).encode())
    return digest.hexdigest()
