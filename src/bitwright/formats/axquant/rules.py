from bitwright.allocate.axquant.rules import average_bits as average_bits  # SHIM
from bitwright.allocate.axquant.rules import axquant_role as axquant_role  # SHIM
from bitwright.allocate.axquant.rules import distribution as distribution  # SHIM
from bitwright.allocate.axquant.rules import floor as floor  # SHIM
