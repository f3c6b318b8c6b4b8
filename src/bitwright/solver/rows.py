from bitwright.solver.gptq import quantize_row_blocks as solve_rows  # noqa: F401  # SHIM
