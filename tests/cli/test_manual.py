import contextlib
import re

import pytest
import yaml

import tuner
from tests.support import ROOT
from tuner.record.values import walk
from tuner.spec.schema import search_file_schema

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def block(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[-1]


@pytest.mark.slow
def test_the_readmes_search_finds_a_good_model(project):
    (project.folder / "task.py").write_text(block("python"))
    project.file.write_text(block("yaml"))
    run = project.inline(("search.trials", 5), ("search.verify", False))
    task = tuner.load_best(run)
    assert task.evaluate(task.trial)["accuracy"] == run.best()["score"] > 0.9


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def settings_in(schema, definitions, path=()):
    """The path of every fixed key of the search file."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for form in schema.get("anyOf", ()):
        yield from settings_in(form, definitions, path)
    for key, inner in schema.get("properties", {}).items():
        yield (*path, key)
        yield from settings_in(inner, definitions, (*path, key))


def settings_shown(page):
    """The paths that a page shows as keys: in a YAML example, in a table of keys, or as code in a sentence."""
    text = page.read_text()
    for example in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL) + re.findall(r"`(\w+: \{[^`]*\})`", text):
        with contextlib.suppress(yaml.YAMLError):
            yield from (path for path, _ in walk(yaml.safe_load(example)))
    for name in re.findall(r"`(\w+(?:\.\w+)+)[`:]", text):
        yield tuple(name.split("."))
    parent = ()
    for line in text.splitlines():
        if heading := re.match(r"(?:#+|\| Key under) `([\w.]+)`", line):
            parent = tuple(heading[1].split("."))
        elif line.startswith("## "):
            parent = ()
        elif parent and line.startswith("| `"):
            yield from ((*parent, key) for key in re.findall(r"`(\w+)`", line.split("|")[1]))


def test_every_setting_is_in_the_manual_under_its_own_block():
    schema = search_file_schema()
    shown = {path[:end] for page in PAGES for path in settings_shown(page) for end in range(len(path) + 1)}
    assert set(settings_in(schema, schema["$defs"])) - shown == set()
