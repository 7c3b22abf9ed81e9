import json
import random

import pytest
import tomlkit
import yaml

from tuner.errors import InputError
from tuner.record.values import walk, with_changes
from tuner.spec.files.editing.config_file import ConfigFile
from tuner.spec.files.reader import read_file


def changed(tmp_path, name, text, values):
    file = tmp_path / name
    file.write_bytes(text.encode())
    config = ConfigFile(file)
    config.change(
        {tuple(int(key) if key.isdigit() else key for key in path.split(".")): v for path, v in values.items()}
    )
    config.save()
    return file.read_bytes().decode()


YAML_CASES = [
    ("# é😀\nlr:   1e-3   # rate\nwd: 1e-3", {"lr": 1e-5, "wd": 0.001}, "# é😀\nlr:   1.0e-05   # rate\nwd: 1e-3"),
    ("a: { x: 1,y: [1,  2] }\n", {"a.x": 2, "a.y": [1, 3, 4]}, "a: { x: 2,y: [1,  3, 4] }\n"),
    ("a: 'x'\nb: \"x\"\nc: x\n", {"a": "it's", "b": "y", "c": "no"}, "a: 'it''s'\nb: \"y\"\nc: \"no\"\n"),
    ("a:\nb:  # none\nc: [1]\n", {"a": 1, "b": 2, "c": None}, "a: 1\nb: 2  # none\nc: null\n"),
    ("a: ['q', 'v', 'o']\nb: ['q']\n", {"a": ["q", "k"], "b": ["q", "k"]}, "a: ['q', 'k']\nb: ['q', 'k']\n"),
    ("a: [\n  1,\n  2,\n]\nb: [\n  x\n]\n", {"a": [1], "b": ["x", "y,"]}, "a: [\n  1,\n]\nb: [\n  x,\n  'y,'\n]\n"),
    ("a: {x: 1e-3, y: 'b'}\nb: True\n", {"a": {"y": "b"}, "b": False}, "a: {y: 'b'}\nb: False\n"),
    ("a: |\n  old\n\nb: 1\n", {"a": "new"}, "a: new\n\nb: 1\n"),
    ("a: !!float 1\nb: !ref <a>\nc: !keep x\n", {"a": 0.5, "b": 2}, "a: !!float 0.5\nb: 2\nc: !keep x\n"),
    ("a: !!python/tuple [1, 2]\n", {"a": (3,)}, "a: !!python/tuple [3]\n"),
    ("a: &a 1\nb: *a\n", {"a": 2, "b": 2}, "a: &a 2\nb: *a\n"),
    ("a: &a 1\nb: *a\n", {"a": 2}, "a: &a 2\nb: 1\n"),
    ("a: &a 1\nb: *a\n", {"b": 2}, "a: &a 1\nb: 2\n"),
    ("a: &a {x: 1, y: 1}\nb: *a\n", {"b.x": 2}, "a: &a {x: 1, y: 1}\nb: {<<: *a, x: 2}\n"),
    ("a: &a\n  x: 1\nb:\n  <<: *a  # all\n", {"b.x": 2}, "a: &a\n  x: 1\nb:\n  <<: *a  # all\n  x: 2\n"),
    ("a: &a\n  x: 1\nb:\n  <<: *a\n", {"a.x": 2, "b.x": 2}, "a: &a\n  x: 2\nb:\n  <<: *a\n"),
    ("a:\n- 1  # one\n- 2\nb: 1\n", {"a": [3, 2, -1]}, "a:\n- 3  # one\n- 2\n- -1\nb: 1\n"),
    ("a:\n  - -1\n  # two\n  - -2\nb: 1\n", {"a": [-1]}, "a:\n  - -1\n  # two\nb: 1\n"),
    ("a:\n- 1\nb: 1\n", {"a": []}, "a:\n  []\nb: 1\n"),
    ("o:\n  n: adam  # n\n  eps: 1\n", {"o": {"n": "sgd", "m": 0.9}}, "o:\n  n: sgd  # n\n  m: 0.9\n"),
    ("---\ndefaults:\n  - opt: adam\n...\n", {"defaults.0.opt": "sgd"}, "---\ndefaults:\n  - opt: sgd\n...\n"),
]
JSON_CASES = [
    ('{\n\t"a" : 1e-3, // a\n\t"b":[1,2,],\n}', {"a": 0.5, "b.1": "é"}, '{\n\t"a" : 0.5, // a\n\t"b":[1,"é",],\n}'),
    ('{\n  "a": [\n    1\n  ]\n}\n', {"a": [1, 2]}, '{\n  "a": [\n    1,\n    2\n  ]\n}\n'),
    ('{"s":"\\"a\\": 1","t":{"a":1},"a":1}', {"a": None}, '{"s":"\\"a\\": 1","t":{"a":1},"a":null}'),
]
TOML_CASES = [
    ("a = 1e-3  # a\n\n[t]\n  b   = 'x'\n", {"a": 0.5, "t.b": "y"}, "a = 0.5  # a\n\n[t]\n  b   = 'y'\n"),
    ("t.a = 1\nu = {b=1,c=true}\n", {"t.a": 2, "u.c": False}, "t.a = 2\nu = {b=1,c=false}\n"),
    ("a = [\n  1,  # one\n]\n", {"a": [2, 3]}, "a = [\n  2,  # one\n  3,\n]\n"),
    ("[[l]]\na = 1\n[[l]]\na = 1 # b\n", {"l.1.a": 2}, "[[l]]\na = 1\n[[l]]\na = 2 # b\n"),
    ("[o]\nn = 1  # n\neps = 1\n", {"o": {"n": 2, "m": 3}}, "[o]\nn = 2  # n\nm = 3\n"),
]
CASES = {"c.yaml": YAML_CASES, "c.jsonc": JSON_CASES, "c.toml": TOML_CASES}


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
@pytest.mark.parametrize(("name", "text", "values", "expected"), [(n, *case) for n in CASES for case in CASES[n]])
def test_only_the_values_change(tmp_path, name, text, values, expected, newline):
    assert changed(tmp_path, name, text.replace("\n", newline), values) == expected.replace("\n", newline)


@pytest.mark.parametrize(
    ("name", "text", "value", "reason"),
    [
        ("c.toml", "a = 1\nb = 1\n", None, "no null"),
        ("c.toml", "a = 1\n[[b]]\nx = 1\n", 3, "array of tables"),
        ("c.json", '{"a": 1, "b": 1}', float("inf"), "JSON"),
        ("c.yaml", "a: 1\nb:\n  - 1  # why\n  - 2\n", 3, "comments"),
        ("c.jsonc", '{"a": 1, "b": [1 /* why */]}', 3, "comments"),
    ],
)
def test_a_value_that_cannot_be_written_changes_nothing(tmp_path, name, text, value, reason):
    (tmp_path / name).write_text(text)
    config = ConfigFile(tmp_path / name)
    with pytest.raises(ValueError, match=reason) as raised:
        config.change({("a",): 2, ("b",): value})
    assert (raised.value.args[0], config.diff()) == (("b",), [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_saving_keeps_the_encoding_the_mode_and_a_link(tmp_path, encoding):
    file, link = tmp_path / "c.yaml", tmp_path / "link.yaml"
    file.write_bytes("\ufeffa: 1 # é\n".encode(encoding))
    file.chmod(0o640)
    link.symlink_to(file)
    config = ConfigFile(link)
    config.change({("a",): 2})
    config.save()
    assert file.read_bytes() == "\ufeffa: 2 # é\n".encode(encoding)
    assert (file.stat().st_mode & 0o777, link.is_symlink(), len(list(tmp_path.iterdir()))) == (0o640, True, 2)

    with pytest.raises(InputError, match="has just changed"):
        config.save()


def random_value(rng, depth):
    if depth and rng.random() < 0.5:
        items = [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
        return items if rng.random() < 0.5 else dict(zip(rng.sample("abcd", len(items)), items, strict=True))
    return rng.choice([-1, 7, 1e-5, 0.25, True, "adam", "a, b: c", "it's", "1e-3", "two\nlines", "é"])


WRITERS = {
    "block.yaml": lambda data: yaml.safe_dump(data),
    "mixed.yaml": lambda data: yaml.safe_dump(data, default_flow_style=None, indent=4),
    "c.json": lambda data: json.dumps(data, indent=2),
    "c.toml": tomlkit.dumps,
}


@pytest.mark.parametrize("name", WRITERS)
def test_any_change_reads_back_as_itself(tmp_path, name):
    file = tmp_path / name
    for seed in range(40):
        rng = random.Random(seed)
        shared = random_value(rng, 2)  # which YAML writes as an anchor and an alias
        file.write_text(WRITERS[name]({"x": shared, "y": random_value(rng, 3), "z": shared}))
        config = ConfigFile(file)
        values = {rng.choice([path for path, _ in walk(config.data)]): random_value(rng, 2)}
        expected = with_changes(config.data, values.items())
        config.change(values)
        config.save()
        assert read_file(file).data == expected, seed
