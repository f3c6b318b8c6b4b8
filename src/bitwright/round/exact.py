from bitwright.round.lossless import LOSSLESS as LOSSLESS  # SHIM
from bitwright.round.lossless import already_ternary as already_ternary  # SHIM
from bitwright.round.lossless import check_repacked as check_repacked  # SHIM
from bitwright.round.lossless import entries_of as entries_of  # SHIM
from bitwright.round.lossless import exact_scheme as exact_scheme  # SHIM
from bitwright.round.lossless import find_grids as find_grids  # SHIM
from bitwright.round.lossless import stored_scheme as stored_scheme  # SHIM
