"""Derive the priors of quick effort from measured plans: python benchmarks/priors.py PLAN..."""

import math
import sys
from collections import defaultdict

import bitwright
from bitwright.allocate.priors import distortion
from bitwright.codecs.scheme import parse_scheme


def main() -> None:
    by_kind = defaultdict(list)
    for plan in map(bitwright.load_plan, sys.argv[1:]):
        losses = defaultdict(float)
        for tensor in plan.tensors:
            if tensor.predicted_loss:
                losses[tensor.name.split(".")[-2]] += tensor.predicted_loss / distortion(parse_scheme(tensor.scheme))
        for kind, loss in losses.items():
            by_kind[kind].append(loss)
    for kind, losses in by_kind.items():
        print(f"{kind}: {math.prod(losses) ** (1 / len(losses)):.2g}")


if __name__ == "__main__":
    main()
