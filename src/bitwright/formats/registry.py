"""The class of each format that Bitwright writes. targets.py has their names, and the options that each takes."""

from bitwright.errors import refuse_all
from bitwright.formats.base import Format
from bitwright.formats.cactus.format import Cactus
from bitwright.formats.gguf.format import Gguf
from bitwright.formats.hf.autoround import AutoRound
from bitwright.formats.hf.compressed_tensors import CompressedTensors
from bitwright.formats.jang.format import Jang
from bitwright.formats.mlx.format import Mlx
from bitwright.formats.options import Options
from bitwright.formats.targets import find_target, mismatched_options

FORMATS: dict[str, type[Format]] = {kind.name: kind for kind in (Mlx, Jang, AutoRound, CompressedTensors, Cactus, Gguf)}


def format_named(name: str, options: Options) -> type[Format]:
    """Return the class of the format that `--to` names, after checking that it takes the options which are set."""
    target = find_target(name)._replace(runtime=options.runtime)
    refuse_all(mismatched_options(target, dict(options)))
    return FORMATS[target.format]
