import pytest

from tuner.errors import InputError
from tuner.record.code import snapshot


def make(root, *names, size=1):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"#" * size)


def names_in(taken):
    return sorted(name.removeprefix("project/") for name in taken.files)


def test_what_is_left_out(tmp_path):
    root = tmp_path / "repository" / "task"
    make(tmp_path, "repository/.git/HEAD")
    make(root, "task.py", "lib/tokens.py", "lib/keep.csv", "labels.txt", "data/big.csv", "lib/a.csv", "notes.log")
    make(root, ".env", "prod.env", "key.pem", "aws_credentials.json", "secrets.yaml", ".comet.config", "id_rsa")
    make(root, "env/pyvenv.cfg", "env/lib/x.py", "out/first/run.json", "out/first/ledger/1", "__pycache__/x.pyc")
    (tmp_path / "repository" / ".gitignore").write_text("*.log\n")
    (root / ".gitignore").write_text("data/\n*.csv\n")
    (root / "lib" / ".gitignore").write_text("!keep.csv\n")
    (root / "loop").symlink_to(root)
    assert names_in(snapshot.take_snapshot(root)) == ["labels.txt", "lib/keep.csv", "lib/tokens.py", "task.py"]


def test_data_gives_way_to_the_limit_and_code_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_TOTAL_BYTES", 100)
    make(tmp_path, "task.py", "a.bin", "b.bin", size=40)
    taken = snapshot.take_snapshot(tmp_path)
    assert (names_in(taken), taken.left_out) == (["a.bin", "task.py"], ["b.bin"])
    make(tmp_path, "more.py", size=80)
    with pytest.raises(InputError, match="pass the limit"):
        snapshot.take_snapshot(tmp_path)
