import pytest

import tuner
from tests.support import SCRIPTED
from tuner.cli.check import samples
from tuner.errors import InputError
from tuner.spec.search_file import load_search
from tuner.spec.space.configs import Configs
from tuner.spec.space.constraints import Constraint
from tuner.spec.space.grid import grid_points

MIXED = {
    "base": {"a": 1, "inner": {"b": 1}, "sizes": [1, 1], "kind": "x", "c": 2, "copy": "${a}", "both": "${a}-${c}"}
    | {"near": {"a": 1, "same": "${.a}", "up": "${..c}"}},
    "space": {
        "allocate|a": {"int": [0, 3]},
        "allocate|b": [1, 2, "${a}"],
        "nested|kind": {"choice": [{"allocate|kind": "x"}, {"allocate|kind": "y", "allocate|c": [0, 3]}]},
        "allocate|sizes.0": [1, 2],
        "allocate|sizes.1": {"quniform": [0.5, 1, 0.5]},
        "allocate|loop.accumulate": [1, 2],
    },
}
MILLION = {
    "base": {"a": 0, "b": 0, "c": 0, "copy": "${a}", "text": "${a}-${b}"},
    "space": {f"allocate|{key}": {"int": [0, 99]} for key in "abc"},
}


def grid(project, blocks, *constraints):
    project.write(SCRIPTED, search={"method": "grid"}, constraints=list(constraints), **blocks)
    return load_search(project.file)


@pytest.fixture
def built(low_limits, monkeypatch):
    """The points whose configs have been built."""
    points = []
    at = Configs.at
    monkeypatch.setattr(Configs, "at", lambda configs, point: points.append(point) or at(configs, point))
    return points


@pytest.mark.parametrize(
    "constraints",
    [
        ["a > c"],
        ["copy ** 2 * c > 5", "loop.accumulate < a"],
        ["b == 2"],
        ["near.same > near.up"],
        ["0.1 < a * 0.1 <= 0.3", "(a * 0.1 + sizes.1) % 0.2 == 0"],
        ["inner.b > c"],
        ["a / c > 1 or kind in ['x']"],
        ["sum(sizes) > 2", "a < 2"],
        ["sizes.0 > sizes.1 and 0 < a <= 2"],
        ["both == '2-3'"],
        ["x < 1", "1 < 2"],
        ["9 ** (a * 9999999) == 1"],
    ],
    ids=str,
)
def test_screening_keeps_exactly_the_allowed_points_in_order(project, constraints):
    configs = grid(project, MIXED, *constraints).configs
    expected = list(filter(configs.allowed_at, configs.space.every_point()))
    assert list(filter(configs.allowed_at, grid_points(configs))) == expected != []


@pytest.mark.parametrize(
    ("constraint", "first"),
    [
        ("copy > 98", [(99, 0, 0), (99, 0, 1), (99, 0, 2)]),
        ("a + b + c > 197", [(0, 99, 99), (1, 98, 99), (1, 99, 98)]),
        ("a * b == 99 ** 2", [(99, 99, 0), (99, 99, 1), (99, 99, 2)]),
    ],
)
def test_check_finds_the_first_points_of_a_million_without_building_them_all(project, built, constraint, first):
    found = samples(grid(project, MILLION, constraint), 3)
    assert [tuple(candidate.params.values()) for candidate in found] == first
    assert len(built) < 1000


def test_a_constraint_on_the_last_key_is_tested_once_for_each_of_its_values(project, built, monkeypatch):
    configs = grid(project, MILLION, "c == 7").configs
    tested = []
    monkeypatch.setattr(Constraint, "evaluator", lambda _: lambda values: tested.append(values) or values == [7])
    assert len(list(grid_points(configs))) == 10_000
    assert len(tested) == 100


def test_a_grid_that_nothing_satisfies_is_an_error_without_building_it(project, built):
    with pytest.raises(InputError, match="`a > 99` rules out the most"):
        grid(project, MILLION, "a > 99")
    assert len(built) < 1000


def test_check_shows_random_points_where_the_first_cannot_be_found_quickly(project, built):
    found = samples(grid(project, MILLION, "text[0] == '9'"), 3)
    assert [candidate.config["text"][0] for candidate in found] == ["9"] * 3
    assert len(built) < 1000


def test_a_search_skips_the_points_that_are_ruled_out_without_building_them(project, built):
    grid(project, MILLION, "a == 9 and b == 99", "c > 97")
    result = tuner.simulate(project.file, lambda number, config, evaluation: 1.0)
    assert [trial["params"] for trial in result["trials"]] == [{"a": 9, "b": 99, "c": c} for c in (98, 99)]
    assert len(built) < 5000
