import gc

import pytest
from click.testing import CliRunner

from tuner.cli.main import app


@pytest.fixture
def tuner_command(project, monkeypatch):
    """Runs `tuner ...` in this process and in the project's folder, which saves starting Python."""
    monkeypatch.chdir(project.folder)

    def call(*arguments, code=0, input=None):
        result = CliRunner().invoke(app, list(map(str, arguments)), input, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    thresholds = gc.get_threshold()
    yield call
    gc.set_threshold(*thresholds)
