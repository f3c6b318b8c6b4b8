from bitwright.formats.gguf.positions import LONG_FACTORS as LONG_FACTORS  # SHIM
from bitwright.formats.gguf.positions import RunSettings as RunSettings  # SHIM
from bitwright.formats.gguf.positions import limiting_keys as limiting_keys  # SHIM
from bitwright.formats.gguf.positions import run_settings as run_settings  # SHIM
from bitwright.formats.gguf.positions import settings_for as settings_for  # SHIM
