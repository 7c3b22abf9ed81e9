import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner.errors import InputError
from tuner.record.values import changes_between, decode, encode, with_changes
from tuner.spec.files.formats.yaml_format import read_yaml
from tuner.spec.files.reader import read_file
from tuner.spec.files.writer import as_yaml
from tuner.spec.settings.amounts import Amount, parse_amount, parse_bytes

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
SCALARS |= st.sampled_from(["1e-4", "no", "010", "~", "<<", "12:30", "$map"])
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(st.text() | st.integers(), inner, max_size=3)
    ),
    max_leaves=10,
)


def faults_of(text):
    try:
        return "\n".join(map(str, read_yaml(text, "base.yaml").faults))
    except InputError as error:
        return str(error)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("1e-4", 1e-4),
        ("55e-5", 55e-5),
        ("1E-3", 1e-3),
        ("1.e3", 1000.0),
        ("-.5", -0.5),
        ("70_000", 70000),
        ("010", 10),
        ("0x1F", 31),
        ("-.inf", -math.inf),
        ("'1e-4'", "1e-4"),
        ("!!str 5", "5"),
        ("!!float 5", 5.0),
        ("12:30", "12:30"),
        ("2024-01-05", "2024-01-05"),
        ("1.2.3", "1.2.3"),
        ("e5", "e5"),
        ("True", True),
        ("off", False),
        ("", None),
        ("!!python/tuple [1, 2]", (1, 2)),
    ],
)
def test_values_are_read_as_meant(written, meant):
    value = read_yaml(f"key: {written}", "base.yaml").data["key"]
    assert (value, type(value)) == (meant, type(meant))


def test_merges_yield_to_own_keys_and_to_earlier_merges():
    data = read_yaml("a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}\non: 1", "f").data
    assert data["c"] == {"x": 3, "y": 1, "z": 2}
    assert data["on"] == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_crlf(tmp_path, encoding):
    (tmp_path / "f.yaml").write_bytes("name: Åse\r\nlr: 1e-4\r\ntext: |\r\n  a\r\n  b\r\n".encode(encoding))
    assert read_file(tmp_path / "f.yaml").data == {"name": "Åse", "lr": 1e-4, "text": "a\nb\n"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a: 1\nb: !!python/object/apply:os.getcwd []", "base.yaml:2: b: the tag !!python/object/apply:os.getcwd"),
        ("a: 1\nb: 2\na: 3", "base.yaml:3: a: this key is repeated (first on line 1)"),
        ("a:\n\tb: 1", "base.yaml:2: not valid YAML"),
        ("å:\n\tb: 1", "at '\\t' in column 1. Indent with plain spaces"),
        ("a: {b: ${c} epochs}", "put quotes around"),
        ("a: &a [*a]", "names no finished anchor"),
        ("a: 1\n---\nb: 2", "a second document"),
        ("a: 1\nb: \x01", "base.yaml:2: there is a control character"),
        ("a: " + "[" * 150 + "]" * 150, "limit of 100 levels"),
        ("a: " + "[" * 100_000, "nest"),
        ("a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(110)), "limit of 100 levels"),
        ("a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)), "limit of 10,000"),
    ],
    ids=lambda text: text[:25],
)
def test_errors(low_limits, text, expected):
    assert expected in faults_of(text)


@pytest.mark.parametrize(
    ("content", "expected"),
    [(b"#" * 20_000_001, "limit of 20 MB"), (b"a: 1\nb: caf\xe9", ":2: this is not UTF-8")],
    ids=["large", "latin"],
)
def test_files_that_cannot_be_read(tmp_path, content, expected):
    (tmp_path / "f.yaml").write_bytes(content)
    with pytest.raises(InputError, match=expected):
        read_file(tmp_path / "f.yaml")


@given(VALUES)
@pytest.mark.slow
def test_what_is_written_reads_back(value):
    assert repr(read_yaml(as_yaml({"key": value}), "f").data["key"]) == repr(value)


@given(VALUES, VALUES)
def test_a_config_survives_the_ledger_as_a_difference(base, config):
    stored = json.dumps(encode([[list(path), value] for path, value in changes_between(base, config)]), allow_nan=False)
    assert repr(with_changes(base, decode(json.loads(stored)))) == repr(config)


@pytest.mark.parametrize(
    ("text", "value", "unit"),
    [
        ("20 Epochs", 20, "epochs"),
        ("70_000 examples", 70000, "examples"),
        ("1e3 steps", 1000, "steps"),
        ("90s", 90, "seconds"),
        ("1.5 h", 5400, "seconds"),
        (".5 epoch", 0.5, "epochs"),
    ],
)
def test_amounts(text, value, unit):
    assert parse_amount(text) == Amount(value, unit) == parse_amount(str(Amount(float(value), unit)))


@pytest.mark.parametrize(
    "text", [20, "epochs", "-1 epochs", "0 steps", "1.5 steps", "3 epocs", "1,500 h", "1.2.3 h", "1e999 s", None]
)
def test_bad_amounts(text):
    with pytest.raises(ValueError):
        parse_amount(text)


def test_sizes():
    assert (parse_bytes("1.5 GB"), parse_bytes("2MiB")) == (1_500_000_000, 2 * 2**20)
