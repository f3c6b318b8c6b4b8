"""Small matrices times columns of lanes, four rows at a time, so that the sums stay in registers."""

from bitwright.solver.kernels.lanes import LANES, Lanes, Pointer, load, part, scalar, spread, store


@part
def four_sums(A: Pointer, width: int, x: Pointer, stride: int, count: int) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Σ A[k, i] x[i] over i < count, for four rows k of a matrix that is `width` wide."""
    a, b, c, d = spread(0.0), spread(0.0), spread(0.0), spread(0.0)
    for i in range(count):
        column = load(x + i * stride)
        a += column * scalar(A + i)
        b += column * scalar(A + width + i)
        c += column * scalar(A + 2 * width + i)
        d += column * scalar(A + 3 * width + i)
    return a, b, c, d


@part
def multiply(A: Pointer, height: int, width: int, x: Pointer, stride: int, count: int, out: Pointer) -> None:
    for j in range(0, height, 4):
        a, b, c, d = four_sums(A + j * width, width, x, stride, count)
        store(out + j * LANES, a)
        store(out + (j + 1) * LANES, b)
        store(out + (j + 2) * LANES, c)
        store(out + (j + 3) * LANES, d)
