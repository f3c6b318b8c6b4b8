"""Write and read GGUF files, for llama.cpp, Ollama and LM Studio.

To describe a model  `convert/` gives the layout and the settings, and `checkout.py` fetches the converter for it.
                     `tokenizer/` gives the vocabulary, and `labels.py` the keys that people see.
To write a file      `format.py` packs each weight, and `write.py` spools the bytes and puts a header before them.
                     `towers.py`, `drafter.py` and `ollama/` are for the files beside the model.
To read one back     `container.py` parses the header, and `read.py` decodes the tensors and undoes the layout.
                     `standalone.py` and `config.py` do so where there is no source.
About llama.cpp      `presets.py`, `releases.py`, `positions.py` and `ranges.py` say what it does and cannot do.
"""
