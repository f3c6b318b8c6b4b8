"""The formats that Bitwright writes."""

from bitwright.errors import BitwrightError
from bitwright.formats.base import Format
from bitwright.formats.cactus.format import Cactus
from bitwright.formats.gguf.format import Gguf
from bitwright.formats.hf.autoround import AutoRound
from bitwright.formats.hf.base import ServingFormat
from bitwright.formats.hf.compressed_tensors import CompressedTensors
from bitwright.formats.jang.format import Jang
from bitwright.formats.mlx.format import Mlx
from bitwright.formats.options import Options

FORMATS: dict[str, type[Format]] = {kind.name: kind for kind in (Mlx, Jang, AutoRound, CompressedTensors, Cactus, Gguf)}


def format_named(name: str, options: Options) -> type[Format]:
    if name not in FORMATS:
        raise BitwrightError(
            f"{name!r} is not a format that can be written. Use --to with one of: {', '.join(FORMATS)}."
        )
    if options.hadamard is not None and name != Jang.name:
        raise BitwrightError(f"The runtimes of {name} would ignore the rotation of --hadamard. Use it with --to jang.")
    if options.metadata_from is not None and name != Gguf.name:
        raise BitwrightError("--metadata-from gives a GGUF file its metadata. Use it with --to gguf.")
    if options.rotate and options.metadata_from is not None:
        raise BitwrightError("--rotate changes the norms, which --metadata-from would put back. Drop one of them.")
    if (options.hardware or options.tensor_parallel) and not issubclass(FORMATS[name], ServingFormat):
        raise BitwrightError(
            "--hardware and --tensor-parallel are for vLLM and SGLang. Use --to compressed-tensors or --to autoround."
        )
    if options.kv_cache and name != CompressedTensors.name:
        raise BitwrightError(f"{name} has no place for the scales of --kv-cache. Use it with --to compressed-tensors.")
    if options.llama_cpp is not None and name != Gguf.name:
        raise BitwrightError("--llama-cpp names the converter for GGUF files. Use it with --to gguf.")
    return FORMATS[name]
