"""What a comparison reports. See docs/commands.md for each figure's definition."""

from pydantic import BaseModel


class Score(BaseModel):
    """One artifact against its source. The routing figures are None for a dense model."""

    artifact: str
    bytes: int
    bpw: float
    kl: float
    #: 95%, for text of this kind. None where the windows are too few, or overlap.
    kl_interval: tuple[float, float] | None
    kl_median: float
    kl_p99: float
    #: These three are None in the manifests of release 0.3.0.
    kl_p999: float | None = None
    #: By the first and last position in a window, as in "32-63".
    kl_by_position: dict[str, float] | None = None
    #: Only for the built-in sample, and only its kinds that the windows reach.
    kl_by_kind: dict[str, float] | None = None
    top1: float
    ppl: float
    ppl_source: float
    #: After each block: the mean of |ĥ − h| / |h| over a sample of tokens.
    drift_by_layer: list[float] = []
    routing: float | None = None
    routing_by_layer: dict[int, float] | None = None
    kl_forced_routing: float | None = None
    #: The source's perplexity over the artifact's. No task was run.
    quality_retention: float
    #: Its bytes over those of the model with every matrix at 4 bits and group 64, and the rest at 16.
    size_ratio: float
    #: The limits that it was held to and missed.
    failures: list[str] = []


class Comparison(BaseModel):
    source: str
    text: str
    windows: int
    length: int
    artifacts: list[Score]

    @property
    def passed(self) -> bool:
        return not any(score.failures for score in self.artifacts)
