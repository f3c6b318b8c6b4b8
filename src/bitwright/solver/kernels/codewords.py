"""The nearest codeword under column weights, among all of a codebook.

Codewords are made of few values, so there are few different halves. Each half's cost is computed once, and a codeword
then takes one comparison.
"""

from typing import NamedTuple

from bitwright.solver.kernels.lanes import (
    LANES,
    Lanes,
    Pointer,
    integer,
    load,
    minimum,
    part,
    rint,
    scalar,
    spread,
    store,
    tag,
    tagged,
    where,
)

#: The most halves that there can be: three values in each of four places.
TABLE = 81


class Codewords(NamedTuple):
    """A half is a number whose digits, lowest first, are places among the values."""

    #: [value_count], ascending.
    values: Pointer
    #: int32 [half_count, 2]: each first half that occurs, and where its codewords end in `seconds`.
    halves: Pointer
    #: int32 [codewords]: their second halves.
    seconds: Pointer
    value_count: int
    half_count: int
    #: Of a codeword.
    length: int
    #: Scratch [2, TABLE, LANES].
    tables: Pointer


@part
def nearest_codeword(book: Codewords, u: Pointer, weights: Pointer, offset: float, out: Pointer) -> Lanes:
    """Write the codeword c, plus `offset`, with the least Σ weight · c (c − 2u), and return that sum."""
    half, later = book.length // 2, book.tables + TABLE * LANES
    _tabulate(book, u, weights, offset, book.tables)
    _tabulate(book, u + half * LANES, weights + half, offset, later)
    first, second = load(book.tables + integer(book.halves) * LANES), load(later + integer(book.seconds) * LANES)
    least, start = first + second, 0
    for index in range(book.half_count):
        own, stop = load(book.tables + integer(book.halves + 2 * index) * LANES), integer(book.halves + 2 * index + 1)
        rest = load(later + integer(book.seconds + start) * LANES)
        for word in range(start + 1, stop):
            rest = minimum(load(later + integer(book.seconds + word) * LANES), rest)
        better, start = own + rest < least, stop
        least, first, second = minimum(own + rest, least), where(better, own, first), where(better, rest, second)
    _spell(book, tag(first), offset, out)
    _spell(book, tag(second), offset, out + half * LANES)
    return least


@part
def _tabulate(book: Codewords, u: Pointer, weights: Pointer, offset: float, table: Pointer) -> None:
    """The cost of every half, each tagged with its number."""
    size = 1
    store(table, spread(1e-30))  # a tagged zero would be subnormal, which some processors are slow at, or flush
    for j in range(book.length // 2):
        twice = 2.0 * load(u + j * LANES)
        for lower in range(book.value_count):
            digit = book.value_count - 1 - lower  # the entries of digit 0 are read until last
            value = spread(scalar(book.values + digit)) + offset
            cost = (value - twice) * value * scalar(weights + j)
            for index in range(size):
                number = digit * size + index
                store(table + number * LANES, tagged(load(table + index * LANES) + cost, number))
        size *= book.value_count


@part
def _spell(book: Codewords, number: Lanes, offset: float, out: Pointer) -> None:
    for j in range(book.length // 2):
        higher = rint((number - (book.value_count - 1) * 0.5) * (1.0 / book.value_count))
        digit, value = number - higher * book.value_count, spread(scalar(book.values))
        for place in range(1, book.value_count):
            value = where(digit > place - 0.5, scalar(book.values + place), value)
        store(out + j * LANES, value + offset)
        number = higher
