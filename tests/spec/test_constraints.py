from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner.cli.check import samples
from tuner.spec.space.constraints import Constraint


def holds(text, **values):
    return Constraint(text).holds(values.get)


def test_a_grid_of_tenths_has_every_mix_that_sums_to_one(load):
    space = ", ".join(f"allocate|{key}: {{quniform: [0, 1, 0.1]}}" for key in "abc")
    spec = load(
        f"base: {{a: 0, b: 0, c: 0}}\nspace: {{{space}}}\nconstraints: [a + b + c == 1]\nsearch: {{method: grid}}"
    )
    assert len(samples(spec, 100)) == 66


@pytest.mark.parametrize(
    "text",
    [
        "sum([0.7, 0.2, 0.1]) == 1",
        "0.1 + 0.2 - 0.3 == 0",
        "0.1 + 0.2 in [0.3, 0.5]",
        "not 0.1 + 0.2 > 0.3",
        "0.3 % 0.1 == 0 and 0.3 // 0.1 == 3",
        "int(0.29 * 100) == 29 and int(2.7) == 2",
        "(100 * 0.07) % 1 == 0",
        "int(log(1000, 10)) == 3",
        "1 / 3 * 3 == 1",
        "1e-20 > 0 and 1e-20 != 2e-20",
        "0.999999999 < 1",
        "10 ** 15 + 1 > 1e15 and 1e15 + 1 - 1e15 == 1",
        "1e13 % 7 == 3",
        "'a' + 'b' in 'cab' and [1] + [2] == [1, 2]",
        "None is None and 1 not in [2]",
    ],
)
def test_arithmetic_gives_what_it_would_on_paper(text):
    assert holds(text)


@given(
    st.lists(st.integers(-30, 30), min_size=4, max_size=4),
    st.sampled_from([10, 100, 10**9]),
    st.sampled_from(["a + b + c", "a - b - c", "a * 3 - b", "a + b - c - d"]),
    st.sampled_from(["==", "!=", "<", "<=", ">", ">="]),
)
def test_comparisons_of_decimals_agree_with_exact_fractions(numerators, denominator, left, comparison):
    exact = {name: Fraction(numerator, denominator) for name, numerator in zip("abcd", numerators, strict=True)}
    exact["tie"] = eval(left, {}, exact)
    floats = {name: float(value) for name, value in exact.items()}
    for text in (f"{left} {comparison} d", f"{left} {comparison} tie"):
        assert holds(text, **floats) == eval(text, {}, exact)
