"""Plant faults in the files of a job, after they are written and before they are checked."""

import gguf
import numpy as np
import tiny
from safetensors.torch import save_file

from bitwright.commands import quantize


def after_writing(monkeypatch, damage):
    """Call `damage` on the folder of each output or rung, as soon as its weights are written."""
    write_model = quantize.write_model

    def write_and_damage(job, plan, rounded, folder, labels):
        written = write_model(job, plan, rounded, folder, labels)
        damage(folder)
        return written

    monkeypatch.setattr(quantize, "write_model", write_and_damage)


def scales_times(factor):
    """Return a damage that multiplies the scales of each down projection, in a file of any kind."""

    def damage(folder):
        for file in folder.glob("*.gguf"):
            for tensor in gguf.GGUFReader(file, "r+").tensors:
                if "ffn_down" in tensor.name and tensor.tensor_type == gguf.GGMLQuantizationType.Q8_0:
                    tensor.data.reshape(-1, 34).view(np.float16)[:, 0] *= factor
        for file in folder.glob("model*.safetensors"):
            stored = tiny.tensors(folder)
            for name in stored:
                if "down_proj" in name and name.endswith(("scales", "weight_scale")):
                    stored[name] *= factor
            save_file(stored, file, {"format": "mlx" if any("biases" in name for name in stored) else "pt"})

    return damage


def set_field(file, key, value):
    """Overwrite a number in a GGUF's metadata."""
    field = gguf.GGUFReader(file, "r+").fields[key]
    field.parts[field.data[0]][0] = value
