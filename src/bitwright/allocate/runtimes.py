from bitwright.allocate.cache import context_to_fit as context_to_fit  # SHIM
