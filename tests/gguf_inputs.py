"""Float GGUFs and checkpoints that several tests of the GGUF format start from."""

import gguf
import tiny
import torch


def write_float(source, path, spoil=False):
    """Write a tiny Gemma as llama.cpp's converter does, with 1 added to the norms.

    With `spoil`, one matrix differs a little from the source's.
    """
    writer, names = gguf.GGUFWriter(path, "gemma3"), gguf.TensorNameMap(gguf.MODEL_ARCH.GEMMA3, 2)
    writer.add_block_count(2)
    writer.add_array("tokenizer.ggml.scores", [0.5, 1.5])
    for name, value in tiny.tensors(source).items():
        value = value + ("norm" in name) + 0.01 * (spoil and "1.mlp.up" in name)
        writer.add_tensor(names.get_name(name, (".weight",)), value.numpy())
    finish(writer)
    return path


def finish(writer):
    """Write out and close a GGUF."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_drafter(tensors):
    """Give a tiny Qwen 3.5 a multi-token-prediction block."""
    tensors |= {n.replace("model.layers.1", "mtp.layers.0"): t + 1 for n, t in tensors.items() if "layers.1" in n}
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    tensors |= {f"mtp.{name}.weight": torch.rand(64) for name in norms} | {"mtp.fc.weight": torch.rand(64, 128)}
