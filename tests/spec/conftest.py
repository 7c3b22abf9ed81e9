import pytest

from tuner.errors import InputError
from tuner.spec.command_line.overrides import parse_overrides
from tuner.spec.search_file import load_search

DEFAULT_BLOCKS = {
    "task": "scripted.py:Scripted",
    "objective": "{metric: score, mode: max}",
    "search": "{trials: 5}",
    "loop": "{length: 3 epochs}",
}


@pytest.fixture
def low_limits(monkeypatch):
    """Lowers the limits that take a second to reach."""
    monkeypatch.setattr("tuner.spec.files.formats.plain_data.MAX_VALUES", 10_000)
    for module in ("configs", "dry_run", "grid"):
        monkeypatch.setattr(f"tuner.spec.space.{module}.MAX_DRAWS", 200)


@pytest.fixture
def warned():
    """The warnings that `load` has given."""
    return []


@pytest.fixture
def load(project, warned):
    """Loads a search file that has the given text, after the required blocks that the text leaves out."""

    def load(text, *overrides):
        head = "".join(f"{key}: {value}\n" for key, value in DEFAULT_BLOCKS.items() if f"{key}:" not in text)
        project.file.write_text(head + text, "utf-8")
        return load_search(project.file, parse_overrides(overrides), warn=warned.append)

    return load


@pytest.fixture
def errors_of(load):
    def errors_of(text, *overrides):
        with pytest.raises(InputError) as caught:
            load(text, *overrides)
        return str(caught.value)

    return errors_of
