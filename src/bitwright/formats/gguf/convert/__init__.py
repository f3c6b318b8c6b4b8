"""A GGUF's tensor layout and metadata come from Bitwright's own tables, llama.cpp's converter, or a GGUF.

`template.py` chooses among them. To follow how the converter is traced, read in this order:

    lazy.py      Tensors without values, which record what is done to them as expressions.
    spelling.py  The model as a checkpoint of such tensors, under the names that the converter expects.
    run.py       The converter's run on that checkpoint, which gives one expression for each GGUF tensor.
    layout.py    The expressions that only move whole rows, and so can be applied to packed weights.
    trace.py     The search for a spelling that the converter gets right.
"""
