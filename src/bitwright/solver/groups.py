from bitwright.solver.hessian import BlockLDL as BlockLDL  # SHIM
