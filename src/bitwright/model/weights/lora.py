"""What the LoRA adapters of all libraries share: their tensors, and the changes that those make to a model's."""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import Tensor

from bitwright.errors import BitwrightError
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import Weight
from bitwright.store.adapter_files import adapter_weights_file
from bitwright.store.files import Store
from bitwright.store.tensors import TensorFile

#: Takes a slice of a stored tensor's first axis, in float32, and changes it in place.
Update = Callable[[Tensor, slice], object]

SAVE_AGAIN = "Save the adapter again, from the model that was trained."


class Adapter:
    """The updates that merge an adapter into each tensor of its base, as that tensor is read."""

    #: What to do with an adapter that its own library can merge, and Bitwright cannot.
    remedy: str

    def __init__(self, store: Store, base: Inventory) -> None:
        self.name = store.name
        self.base = base
        self.saved = open_tensors(store)
        #: For each stored tensor of the base that it changes. Whole tensors are replaced before anything is added.
        self.updates: dict[str, list[Update]] = defaultdict(list)
        #: Whether some pair of factors adds anything. An untrained adapter has a factor of zeros in each.
        self.adds_anything = False
        self.notices: list[str] = []
        if not self.saved.tensors:
            raise self.refusal("has no tensors, as after a save that failed", SAVE_AGAIN)
        if empty := next((key for key, info in self.saved.tensors.items() if 0 in info.shape), None):
            raise self.refusal(f"has no values for {empty}, as when a sharded model is saved ungathered", SAVE_AGAIN)

    def refusal(self, reason: str, remedy: str | None = None) -> BitwrightError:
        """Return the error that refuses this adapter. `reason` continues a sentence that names it."""
        return BitwrightError(f"The adapter {self.name} {reason}. {remedy or self.remedy}")

    def misfit(self, name: str, stored: tuple[int, ...] | None, adapted: tuple[int, ...]) -> BitwrightError:
        """Return the refusal of a tensor that the base lacks, or has in another shape."""
        found = f"which has shape {list(stored)} and not {list(adapted)}" if stored else "which the model lacks"
        return self.refusal(f"changes {name}, {found}", f"Name the model that it was trained on. {self.remedy}")

    def load(self, key: str) -> Tensor:
        """Return a factor or a vector of magnitudes, in float32."""
        values = self.saved.load(key)
        if not values.is_floating_point():
            raise self.refusal(f"holds {key} as {values.dtype}, and not as floats", SAVE_AGAIN)
        if not values.float().isfinite().all():
            raise self.refusal(f"has NaN or infinity in {key}", "Its training diverged: take an earlier checkpoint.")
        return values.float()

    def add_to_rows(self, weight: Weight, A: Tensor, B: Tensor, scale: float, norms: Tensor | None, first: int) -> None:
        """Add scale · B A to a matrix from its row `first` on. DoRA then gives those rows the lengths `norms`."""
        self.adds_anything |= bool(scale and A.any() and B.any())
        self.updates[weight.sources[0]].append(partial(_add_to_rows, A, B, scale, norms, first))

    def add_to_stack(self, weight: Weight, A: Tensor, B: Tensor, scale: float) -> None:
        """Add scale · B A to each expert, with A as [experts, rank, columns] and B as [experts, rows, rank]."""
        self.adds_anything |= bool(scale and A.any() and B.any())
        for index, source in enumerate(weight.sources):
            expert = index if len(weight.sources) > 1 else None
            self.updates[source].append(partial(_add_to_stack, weight, expert, A, B, scale))

    def replace_rows(self, weight: Weight, key: str, first: int = 0) -> None:
        """Replace a tensor by the rows of the adapter's tensor `key`, from its row `first` on."""
        self.updates[weight.sources[0]].append(partial(_replace_rows, self.saved, key, first))

    def check_complete(self, targeted: Collection[str], adapted: Collection[str]) -> None:
        """Compare the modules that the config targets with those for which there are factors.

        PEFT and MLX leave a module without factors as it is, and people drop layers from an adapter in that way. But a
        kind of module that is missing from every layer means that the file and the config do not belong together.
        """
        missing = [module for module in targeted if module not in adapted]
        kinds = {module.rpartition(".")[2] for module in adapted}
        if absent := next((module for module in missing if module.rpartition(".")[2] not in kinds), None):
            raise self.refusal(
                f"has no factors for any {absent.rpartition('.')[2]}, though its config targets {absent}",
                "Save it again, or take that module out of adapter_config.json if it was dropped on purpose.",
            )
        if missing:
            self.notices.append(
                f"The adapter {self.name} has no factors for {len(missing):,} of the {len(targeted):,} modules that "
                f"its config targets, such as {missing[0]}. They stay unchanged, as in the library that saved it."
            )


def open_tensors(store: Store) -> TensorFile:
    """Open the tensors of an adapter, whose file must be whole."""
    file = adapter_weights_file(store)
    local = store.on_disk([file])
    saved = TensorFile(local, file)
    size = (local.folder / file).stat().st_size
    if any(info.start + info.nbytes > size for info in saved.tensors.values()):
        raise BitwrightError(f"The adapter {store.name} has a {file} that is cut short. Fetch or save it again.")
    return saved


def rows_of_stack(weight: Weight, values: Tensor) -> Tensor:
    """Return the view of stored experts that holds one projection, as [..., rows, columns]."""
    rows = (values.mT if weight.transposed else values)[..., weight.first_row :: weight.row_step, :]
    return rows[..., : weight.shape[1], :]


def _add_to_rows(
    A: Tensor, B: Tensor, scale: float, norms: Tensor | None, first: int, values: Tensor, part: slice
) -> None:
    offset = (part.start or 0) - first  # This row of B belongs to the first row of `values`.
    start = max(offset, 0)
    end = min(offset + len(values), len(B))
    if start < end:
        rows = values[start - offset : end - offset]
        rows.add_(B[start:end] @ A * scale)
        if norms is not None:
            lengths = torch.linalg.vector_norm(rows, dim=1).clamp_min(torch.finfo(rows.dtype).tiny)
            rows.mul_((norms[start:end] / lengths)[:, None])


def _add_to_stack(
    weight: Weight, expert: int | None, A: Tensor, B: Tensor, scale: float, values: Tensor, part: slice
) -> None:
    """Add scale · B A to `values`, which are a slice of a stack, or all of one `expert` that is stored alone."""
    experts = part if expert is None else expert
    rows_of_stack(weight, values).add_(B[experts] @ A[experts] * scale)


def _replace_rows(saved: TensorFile, key: str, first: int, values: Tensor, part: slice) -> None:
    start = first + (part.start or 0)
    values.copy_(saved.load(key, slice(start, start + len(values)) if values.dim() else slice(None)))
