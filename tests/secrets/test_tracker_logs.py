import json

from tests.support import COUNTING, runs_of
from tuner.core import wandb_file
from tuner.runners.tracker_logs import hide_in_wandb_logs

SECRET = "Zk39sLq0Pw8xT2"


def item(key, value):
    """An entry of a config or a row, as W&B's records have it."""
    text = json.dumps(value).encode()
    return b"\n" + bytes([len(key)]) + key.encode() + b"\x82\x01" + bytes([len(text)]) + text


def test_a_secret_is_masked_across_blocks_in_a_cut_off_record_and_in_the_runs_other_logs(tmp_path):
    def records(secret, token):
        filler = b"\x08\x00" * (wandb_file.BLOCK_BYTES // 2 - 18)  # so that the secret lies in two blocks
        harmless = [item("pad_token", "<pad>"), item("tokens", 1234567890123), item("sort_key", "length")]
        arguments = b"R\x1e" + token + b"R\x01x"  # a field's tag can be a letter, which is no part of the token
        return [filler + item("api_token", secret), *harmless, arguments, item("note", f"with {secret} too") + bytes(9)]

    run = tmp_path / "outputs/wandb/run-20260101_000000-abc"
    (run / "files").mkdir(parents=True)
    (run / "run-abc.wandb").write_bytes(wandb_file.pack(records(SECRET, b"hf_" + b"Zq7" * 9))[:-5])
    (run / "files/config.yaml").write_text(f"api_key:\n  value: {SECRET}\n")
    assert (run / "run-abc.wandb").read_bytes().count(SECRET.encode()) == 1

    hide_in_wandb_logs(tmp_path)
    file = (run / "run-abc.wandb").read_bytes()
    assert list(wandb_file.unpack(file)) == records("<secret>******", b"<secret>" + b"*" * 22)[:-1]
    assert SECRET.encode() not in file
    assert (run / "files/config.yaml").read_text() == "api_key:\n  value: <secret>******\n"


def test_a_secret_is_masked_in_a_log_that_a_trial_leaves_in_its_working_folder(project):
    (project.folder / "log.bin").write_bytes(wandb_file.pack([item("api_token", SECRET)]))
    (project.folder / "logs.py").write_text(
        "import os, shutil\n"
        "def train(config):\n"
        "    os.makedirs('wandb/offline-run-1')\n"
        "    shutil.copy('log.bin', 'wandb/offline-run-1/run-1.wandb')\n"
        "    return 1.0\n"
    )
    project.write(COUNTING, task="logs.py:train", loop=None, runs=runs_of({"x": 1})).inline()
    kept = project.run / "trials/0000/work/wandb/offline-run-1/run-1.wandb"
    assert list(wandb_file.unpack(kept.read_bytes())) == [item("api_token", "<secret>******")]
