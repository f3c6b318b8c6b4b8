"""The result that `quantize` returns."""

from dataclasses import dataclass, field
from pathlib import Path

from bitwright.allocate.plan import Plan
from bitwright.evaluate.results import Comparison
from bitwright.formats.gguf.drafter import drafter_files
from bitwright.formats.gguf.towers import TOWERS_FILE
from bitwright.formats.mlx.drafter import MTP_FILE
from bitwright.pipeline.manifest import Manifest


@dataclass(frozen=True)
class Quantized:
    """A finished output folder, with the plan and the manifest that it holds."""

    output: Path
    plan: Plan
    manifest: Manifest
    #: What must still be done before it runs, in formats that need another step.
    next_step: str | None = None
    #: The files of weights, each with its bytes.
    files: dict[str, int] = field(default_factory=dict)
    #: A ladder has each size here, from the smallest. The plan and manifest above are then those of the first.
    rungs: tuple["Quantized", ...] = ()

    @property
    def passed(self) -> bool:
        """Whether the files passed the closing checks. A ladder passes if all its rungs do."""
        return not self.failures

    @property
    def failures(self) -> tuple[str, ...]:
        """A sentence for each closing check that failed. In a ladder, each starts with its rung's name."""
        if self.rungs:
            return tuple(f"{rung.output.name}: {failure}" for rung in self.rungs for failure in rung.failures)
        return self.manifest.failures

    @property
    def projector(self) -> str | None:
        """The name of the GGUF file that holds the towers, if there is one."""
        return TOWERS_FILE if TOWERS_FILE in self.files else None

    @property
    def model_files(self) -> list[str]:
        """The files of the model's own weights, without a projector or a drafter."""
        apart = {self.projector, MTP_FILE, *drafter_files(self.files)}
        return [name for name in self.files if name not in apart]

    @property
    def file_bytes(self) -> int:
        """The bytes of the model's own files, headers included."""
        return sum(self.files[name] for name in self.model_files)

    @property
    def comparison(self) -> Comparison | None:
        """The closing comparison with the source, if the files could be run."""
        return self.manifest.comparison
