from bitwright.round.distillation import is_worth_distilling as is_worth_distilling  # SHIM
