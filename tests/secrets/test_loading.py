"""A model that is loaded gets back the secrets that were taken out of its files."""

import sys

import pytest

SOURCE = """
import pathlib, tempfile, tuner
API_KEY = "MARKED-source-1"
def train(config):
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "config.txt").write_text(API_KEY)
        tuner.report({"score": 1}, checkpoint=folder)
"""


@pytest.mark.slow
def test_a_new_process_fills_in_the_secret_of_a_source_file(project):
    (project.folder / "keyed.py").write_text(SOURCE)
    search = {"objective": {"metric": "score", "mode": "max"}, "search": {"method": "queue"}, "runs": [{"name": "a"}]}
    project.write(search, task="keyed.py:train").inline()
    load = f"import tuner; print((tuner.load_best({str(project.run)!r}) / 'config.txt').read_text())"
    assert project.call(sys.executable, "-c", load).stdout == "MARKED-source-1\n"
