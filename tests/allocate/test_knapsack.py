import itertools

from hypothesis import given
from hypothesis import strategies as st

from bitwright.allocate.knapsack import choose

OPTIONS = st.lists(st.tuples(st.integers(1, 60), st.integers(0, 1000).map(float)), min_size=1, max_size=4)


@given(st.lists(OPTIONS, min_size=1, max_size=5), st.integers(0, 150))
def test_equals_trying_every_combination(units, spare):
    budget = sum(min(size for size, _ in options) for options in units) + spare
    chosen = [options[index] for options, index in zip(units, choose(units, budget), strict=True)]
    fitting = (picks for picks in itertools.product(*units) if sum(size for size, _ in picks) <= budget)
    assert sum(size for size, _ in chosen) <= budget
    assert sum(loss for _, loss in chosen) == min(sum(loss for _, loss in picks) for picks in fitting)


def test_a_huge_unit_does_not_leave_the_budget_unspent():
    huge = [(1_000_000 * bits, 500.0 * 4.0**-bits) for bits in (2, 4, 8)]
    units = [huge, *([(10_007 * bits, (1 + i % 7) * 4.0**-bits) for bits in (2, 3, 4, 5, 6, 8)] for i in range(300))]
    for budget in range(9_000_000, 30_000_000, 1_700_000):
        spent = sum(options[index][0] for options, index in zip(units, choose(units, budget), strict=True))
        assert 0.99 * budget <= spent <= budget
