"""Read calibration text through a chat template, without a model."""

from functools import cache
from types import SimpleNamespace

from running import Listener
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from bitwright.calibrate.documents import Reader

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"


@cache
def backend(template):
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), chat_template=template)


def read(source, template=TEMPLATE, memory=10**9, **options):
    """Return the calibration text of a source, and the notices that reading it gave."""
    listener = Listener()
    reader = Reader(SimpleNamespace(backend=backend(template)), listener, memory, **options)
    return "".join(reader.read(source)), listener.notices
