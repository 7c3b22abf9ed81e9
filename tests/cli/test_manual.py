import re

import pytest

import tuner
from tests.support import ROOT
from tuner.spec.schema import search_file_schema

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[1]


def test_the_readmes_search_finds_a_good_model(project):
    (project.folder / "task.py").write_text(block("python"))
    project.file.write_text(block("yaml"))
    run = project.inline(("search.trials", 5))
    task = tuner.load_best(run)
    assert task.evaluate(task.trial)["accuracy"] == run.best()["score"] > 0.9


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_every_setting_is_in_the_manual():
    def keys(schema):
        if isinstance(schema, dict):
            yield from schema.get("properties", ())
        for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
            yield from keys(part)

    manual = " ".join(page.read_text() for page in PAGES)
    assert {key for key in keys(search_file_schema()) if not re.search(rf"\b{key}\b", manual)} == set()
