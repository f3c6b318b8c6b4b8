from bitwright.round.batching import FULL_ROWS as FULL_ROWS  # SHIM
from bitwright.round.batching import bundled as bundled  # SHIM
from bitwright.round.batching import most_together as most_together  # SHIM
from bitwright.round.batching import rows_at_once as rows_at_once  # SHIM
