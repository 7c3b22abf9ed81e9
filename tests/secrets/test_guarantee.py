"""Plants a marked secret in every place where one can enter, and looks for the mark in all that a search leaves."""

import hashlib
import io
import json
import re
import shlex
import stat
import sys
import zipfile

import pytest

import tuner
from tests.support import runs_of
from tuner.errors import InputError
from tuner.record.ledger.segments import encode_line
from tuner.record.run import Run
from tuner.secrets import placeholders, redaction

MARK = "MARKED"
VARIABLES = {"PASSED": "MARKED-passed-1", "DATA_URL": "postgres://me:MARKED/uri@host/db", "OWN_TOKEN": "MARKED-own-1"}
GIVEN = {
    "hf_token": "MARKED-base-1",
    "data": VARIABLES["DATA_URL"],
    "alias": "as MARKED-base-1",
    "password": "MARKED-override-1",
    "api_key": "MARKED-space-1",
}
# It fails unless it is given every real value, and then gives each away in all the ways that it can.
CAREFREE = f"""
import hashlib, os, sys
API_KEY = "MARKED-source-1"

def digest(value):
    return hashlib.sha1(value.encode()).hexdigest()

def give_away(config):
    seen = [config[key] for key in {list(GIVEN)}] + [os.environ["PASSED"], os.environ["WRITTEN"], API_KEY]
    if digest(" ".join(seen)) != "DIGEST" or config["db_pass"].startswith("<"):
        raise SystemError("wrong values")
    print(config, seen, open("hf_token.txt").read(), os.environ.get("OWN_TOKEN"), "hf_" + "MARK" + "ED" * 10)
    print(seen, file=sys.stderr)
    if config["x"] < 0:
        raise ValueError("x" * 980 + str(seen))
"""
TRIALS = {
    "function": """
import json, tempfile, tuner
def train(config):
    give_away(config)
    with tempfile.TemporaryDirectory() as folder:
        with open(folder + "/config.json", "w") as file:
            json.dump(config, file)
        tuner.report({"score": config["x"]}, checkpoint=folder)
""",
    "task": """
import torch, tuner
class Train(tuner.Task):
    def setup(self, config, trial):
        give_away(config)
        self.config, self.used = config, []
        self.model = torch.nn.Linear(1, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.train_data = trial.loader(torch.utils.data.TensorDataset(torch.ones(2, 1)), batch_size=2)
    def loss(self, batch):
        self.used.append(self.config["hf_token"])
        return self.model(batch[0]).sum()
    def evaluate(self, trial):
        assert self.used[0] == self.config["hf_token"]
        return {"score": self.config["x"], "note": str(self.config)}
""",
    "command": """
import yaml
config = yaml.safe_load(open(sys.argv[1]))
assert sys.argv[4:6] == ["--api-key", "MARK" + "ED-command-1"] and sys.argv[3] == os.environ["PASSED"], sys.argv
give_away(config)
for path in ("used.yaml", sys.argv[2] + "/used.yaml"):
    yaml.safe_dump([config, os.environ["OWN_TOKEN"], open("hf_token.txt").read()], open(path, "w"))
print(sys.argv[5], "score:", config["x"])
""",
}
ENTRIES = {
    "function": {"task": "carefree.py:train"},
    "task": {"task": "carefree.py:Train", "loop": {"length": "2 epochs"}},
    "command": {
        "command": f"{sys.executable} carefree.py ${{config_file}} ${{trial_dir}} ${{envvar:PASSED}} "
        "--api-key MARKED-command-1"
    },
}
OVERRIDE = "base.password=MARKED-override-1"


def plant(project, kind, **changes):
    seen = " ".join([*GIVEN.values(), VARIABLES["PASSED"], "MARKED-written-1", "MARKED-source-1"])
    source = CAREFREE.replace("DIGEST", hashlib.sha1(seen.encode()).hexdigest()) + TRIALS[kind]
    (project.folder / "carefree.py").write_text(source)
    (project.folder / "hf_token.txt").write_text("MARKED-file-1\n")
    (project.folder / "notes.md").write_text("Log in with MARKED-file-1, or with MARKED-base-1.")
    (project.folder / "base.py").write_text("import os\ndata = os.environ['DATA_URL']\n")
    (project.folder / "base.yaml").write_text(
        "x: 1\nhf_token: MARKED-base-1\nalias: as ${hf_token}\npassword: stand-in\ndb_pass: none\n"
        "api_key: MARKED-space-1\n"
    )
    search = ENTRIES[kind] | {
        "base": ["base.yaml", "base.py"],
        "objective": {"metric": "score", "mode": "max"},
        "space": {"allocate|api_key": ["MARKED-space-1"]},
        "runs": runs_of({"x": 2, "db_pass": "MARKED-runs-1"}, {"x": -1}),
        "search": {"method": "queue", "retries": 0, "concurrency": 1},
        "environment": {"variables": {"PASSED": None, "WRITTEN": "MARKED-written-1"}},
    }
    project.write(search, **changes)


def is_marked(content):
    if zipfile.is_zipfile(io.BytesIO(content)):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return any(is_marked(archive.read(name)) for name in archive.namelist())
    return MARK.encode() in content


def marked_files(folder):
    return [str(file) for file in folder.rglob("*") if file.is_file() and is_marked(file.read_bytes())]


def shown(finished):
    return finished.stdout + finished.stderr


def states(run):
    return [trial["state"] for trial in tuner.open_run(run).status()["trials"]]


@pytest.fixture
def as_a_new_process(monkeypatch):
    def forget():
        monkeypatch.setattr(placeholders, "_by_run", {})
        monkeypatch.setattr(placeholders, "_active", placeholders.Secrets())
        monkeypatch.setattr(redaction, "_known", {})
        monkeypatch.setattr(redaction, "spellings", {})

    return forget


@pytest.mark.slow
@pytest.mark.parametrize("kind", TRIALS)
def test_no_secret_leaves_an_inline_search(project, kind):
    tracking = {"comet": {"offline": True}, "tensorboard": True} if kind == "function" else {}
    plant(project, kind, tracking=tracking)
    output = shown(project.call("tune-run", "search.yaml", OVERRIDE, "--address", "inline", "-v", env=VARIABLES))
    assert states(project.run) == ["completed", "failed"]
    assert Run(project.run).warnings == []
    assert "ValueError" in output and "<secret:base.hf_token>" in output
    output += shown(project.call("tuner", "best", project.run, "--export", "best", "--json"))
    if kind == "command":
        output += shown(project.call("tuner", "check", "search.yaml", "--json", env=VARIABLES))
        output += shown(project.call("tuner", "status", project.run, "--csv"))
        repeat = shlex.split(project.call("tuner", "best", project.run).stdout.split("of the code")[1].split("\n")[1])
        missing = project.call(*repeat, env=VARIABLES, code=2)
        assert "base.password is missing" in missing.stderr
        output += shown(project.call(*repeat, env=VARIABLES | {"TUNER_SECRET_BASE_PASSWORD": GIVEN["password"]}))
    assert re.findall(f".*{MARK}.*", output) == []
    assert marked_files(project.run) + marked_files(project.folder / "best") == []


@pytest.mark.slow
def test_secrets_are_read_again_and_may_have_changed(project, monkeypatch, as_a_new_process):
    (project.folder / "user.py").write_text(
        "from scripted import Scripted\n"
        "class User(Scripted):\n"
        "    def setup(self, config, trial):\n"
        "        super().setup(config, trial)\n"
        "        type(self).given = config['token'], config['password']\n"
    )
    base = {"token": "MARKED-1", "password": "stand-in"}
    project.write(task="user.py:User", base=base, runs=runs_of({"x": 1}))
    project.inline(("base.password", "MARKED-2"))
    project.write(task="user.py:User", base=base | {"token": "MARKED-3"}, runs=runs_of({"x": 1}, {"x": 2}))
    with pytest.raises(InputError, match=r"base\.password: this secret was given on the command line"):
        project.inline()
    run = project.inline(("base.password", "MARKED-4"))
    assert [trial["params"] for trial in run.status()["trials"]] == [{"x": 1}, {"x": 2}]

    as_a_new_process()
    with pytest.raises(InputError, match=r"base\.password is missing.*TUNER_SECRET_BASE_PASSWORD"):
        tuner.load_best(project.run)
    monkeypatch.setenv("TUNER_SECRET_BASE_PASSWORD", "MARKED-5")
    assert tuner.load_best(project.run).given == ("MARKED-3", "MARKED-5")
    assert marked_files(project.run) == []


def test_a_run_of_an_earlier_release_resumes_and_shows_no_secret(project, as_a_new_process):
    runs = runs_of({"x": 1, "api_key": "MARKED-2"}, {"x": 2})
    project.write(base={"token": "MARKED-1", "api_key": None}, runs=runs[:1]).inline()
    (ledger,) = project.run.glob("ledger/*")
    text = ledger.read_text().replace("<secret:base.token>", "MARKED-1").replace("<secret:runs.0.api_key>", "MARKED-2")
    events = [json.loads(line) for line in text.splitlines()]
    as_format_2 = [{key: value for key, value in event.items() if key not in ("crc", "arguments")} for event in events]
    ledger.write_bytes(b"".join(map(encode_line, as_format_2)))

    as_a_new_process()
    assert MARK not in json.dumps(project.status())
    project.file.unlink()
    assert tuner.load_best(project.run).config["api_key"] == "MARKED-2"

    as_a_new_process()
    project.write(base={"token": "MARKED-3", "api_key": None}, runs=runs).inline()
    assert states(project.run) == ["completed", "completed"]
    assert marked_files(project.run) == [str(ledger)]


@pytest.mark.parametrize("private", ["search.yaml", "scripted.py"])
def test_a_run_is_no_more_readable_than_its_sources(project, private):
    project.write(runs=[{}], loop={"length": "1 epoch"})
    (project.folder / private).chmod(0o600)
    project.inline()
    assert stat.S_IMODE(project.run.stat().st_mode) == 0o700
