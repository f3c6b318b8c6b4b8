from bitwright.measure.hessians import row_tiles as row_tiles  # SHIM
