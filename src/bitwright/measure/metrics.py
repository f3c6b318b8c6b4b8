from bitwright.measure.hessians import Hessians as Hessians  # SHIM
from bitwright.measure.hessians import expert_ranges as expert_runs  # SHIM

__all__ = ["Hessians", "expert_runs"]  # SHIM
