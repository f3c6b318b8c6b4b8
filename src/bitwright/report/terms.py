"""The words for what a model loses, which depend on what it is for."""

from typing import NamedTuple

from bitwright.evaluate.results import Score, loss_name
from bitwright.store.readout import Task

#: An index that the original built is worth keeping if the quantized model finds this share of the neighbours in it.
_KEEPS_INDEX = 0.9


class Terms(NamedTuple):
    """What a task's figures are called."""

    #: The heading of a score's `kl`, and that of its `top1`.
    loss: str
    same_top: str
    #: A sentence that says what the loss is.
    meaning: str


_WORDS = {
    Task.GENERATION: ("Same top token", "KL is in nats per token, and lower is closer."),
    Task.EMBEDDING: ("Same nearest neighbour", "The cosine distance is 1 − cosine to the original's vector."),
    Task.RANKING: ("Same best passage", "KL is in nats per pair, for relevant or not, and lower is closer."),
    Task.CLASSIFICATION: ("Same label", "KL is in nats per example, and lower is closer."),
}


def terms_of(task: Task) -> Terms:
    """Return the words for a task."""
    name = loss_name(task)
    return Terms(name[0].upper() + name[1:], *_WORDS[task])


def agreement_of(score: Score) -> str:
    """Say how well an embedder, a reranker or a classifier agrees with its original."""
    if score.task is Task.RANKING:
        return (
            f"It orders two passages as the original does {score.ranking_agreement:.1%} of the time, and picks the "
            f"same best passage for {score.top1:.0%} of the queries."
        )
    if score.task is Task.CLASSIFICATION:
        return f"It gives the original's label {score.top1:.1%} of the time. Its KL is {score.kl:.3g}."
    in_old_index = score.source_index_overlap or 0.0
    advice = "can be searched with it" if in_old_index >= _KEEPS_INDEX else "is better built again"
    return (
        f"Its vectors have a mean cosine of {score.cosine:.5f} to the original's, and keep "
        f"{score.neighbour_overlap:.1%} of the nearest neighbours. An index that the original built {advice}: there it "
        f"finds {in_old_index:.1%} of them."
    )
