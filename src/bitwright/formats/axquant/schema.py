from bitwright.allocate.axquant.schema import Assignment as Assignment  # SHIM
from bitwright.allocate.axquant.schema import AxPlan as AxPlan  # SHIM
from bitwright.allocate.axquant.schema import Share as Share  # SHIM
from bitwright.allocate.axquant.schema import is_axquant as is_axquant  # SHIM
