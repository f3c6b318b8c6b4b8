"""What a comparison reports. See docs/commands.md for each figure's definition."""

from pydantic import BaseModel


class Score(BaseModel):
    """One artifact against its source. The routing figures are None for a dense model."""

    artifact: str
    bytes: int
    bpw: float
    kl: float
    #: 95%, by resampling whole windows. None when there is only one.
    kl_interval: tuple[float, float] | None
    kl_median: float
    kl_p99: float
    top1: float
    ppl: float
    ppl_source: float
    routing: float | None = None
    routing_by_layer: dict[int, float] | None = None
    kl_forced_routing: float | None = None


class Comparison(BaseModel):
    source: str
    text: str
    windows: int
    length: int
    artifacts: list[Score]
