"""Log files are read while their real writers work on them."""

import csv
import json
import math
import os
import random
import shutil
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest

from tuner.errors import TaskError
from tuner.runners.command.log_files import watcher
from tuner.runners.command.log_files.old_logs import OldLogs
from tuner.runners.command.log_files.text_file import TextFile
from tuner.runners.command.log_files.watcher import CSV, JSON_LINES, TENSORBOARD, LogFiles

CURVE = [0.9, 0.7, 0.7, 0.25]


@pytest.fixture(autouse=True)
def look_at_every_poll(monkeypatch):
    monkeypatch.setattr(watcher, "PAUSE_SECONDS", 0)


class Reader:
    """Collects the messages of a folder."""

    def __init__(self, folder, metric="val_loss", old_logs=None):
        self.logs = LogFiles([folder], metric, old_logs or OldLogs())
        self.metric = metric
        self.messages = []

    def poll(self):
        for _ in range(8):  # each gets at least one entry further through the folder
            self.messages += self.logs.poll()
        return self

    def finish(self):
        self.messages += self.logs.finish()
        return self

    @property
    def scores(self):
        return [message.metrics[self.metric] for message in self.messages if self.metric in message.metrics]

    @property
    def series(self):
        series = {}
        for message in self.messages:
            if self.metric in message.metrics:
                series.setdefault(message.context, []).append(message.metrics[self.metric])
        return series


def read(folder, name, text, metric="val_loss"):
    reader = Reader(folder, metric)
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(text.encode())
    return reader.finish()


def append(path, text):
    with path.open("a") as file:
        file.write(text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("log.csv", "epoch,val_loss\n0,0.9\n1,0.7\n"),
        ("log.csv", "\ufeffval_loss,epoch\r\n0.9,0\r\n\r\n0.7,1"),
        ("log.csv", "epoch;val_loss\n0;0,9\n1;0,7\n"),
        ("log.csv", "val_loss\n0.9\n0.7\n"),
        ("results.csv", "     epoch,     val_loss\n         0,          0.9\n         1,          0.7\n"),
        ("monitor.csv", '#{"t_start": 1.5, "watch": "val_loss"}\nval_loss,l,t\n0.9,10,1\n0.7,12,2\n'),
        ("log.csv", "The val_loss of run 3\n\nepoch,val_loss\n0,0.9\nval_loss improved\n1,0.7\n"),
        ("log.csv", "# epoch,val_loss\n0.0e+00,9.0e-01\n1.0e+00,7.0e-01\n"),
        ("log.csv", "epoch,val_loss\n0,tensor(0.9)\n1,\"tensor(0.7, device='cuda:0')\"\n"),
        ("log.csv", 'sample,val_loss\n"one\n2,3\nfour",0.9\nfive,0.7\n'),
        ("log.csv", "epoch,val_loss\n0,0.9\nval_loss,lr,epoch\n0.7,0.1,1\n"),
        ("log.csv", "step,name,value\n0,lr,0.1\n0,val_loss,0.9\n1,lr,0.2\n1,val_loss,0.7\n"),
        ("progress.txt", "Epoch\tnote\tval_loss\t\n0\t\t0.9\t\n1\t\t0.7\t\n"),
        ("training.log", "epoch,loss,val_loss\n0,2,NA\n1,1,0.9\n2,1,0.7\n"),
        ("log.jsonl", '{"loss": 3}\n{"val_loss": 0.9}\n{"val_loss": null}\n{"val_loss": "0.7"}'),
        ("log.txt", 'Starting\n{"val_loss": 0.9}\n{broken\n{"val_loss": 0.7}\n'),
        ("log.json", '{"name": "val_loss", "value": 0.9, "step": 1}\n{"name": "val_loss", "value": 0.7, "step": 2}\n'),
    ],
)
def test_common_forms_give_their_curve(tmp_path, name, text):
    assert read(tmp_path, name, text).series == {name: [0.9, 0.7]}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.json", json.dumps({"val_loss": 1, "epoch": 10})),
        ("args.txt", json.dumps({"val_loss": 1, "epochs": 10}) + "\n"),
        ("state.json", json.dumps({"log": [{"val_loss": 1}, {"val_loss": 2}]}, indent=2)),
        ("train.log", "epoch 1, val_loss 0.5\nepoch 2, val_loss 0.4\n"),
        ("train.log", "epoch,1,val_loss,0.5\nepoch,2,val_loss,0.4\n"),
        ("train.log", "Watching val_loss\nloading\n50000\n"),
        ("predictions.csv", "id,label\n1,0\n2,1\n"),
        ("log.csv", "val_loss,epoch\n0."),
        ("wandb/run-1/files/history.jsonl", '{"val_loss": 1}\n'),
        ("mlruns/0/a/artifacts/log.csv", "val_loss\n1\n"),
    ],
)
def test_other_files_give_nothing(tmp_path, name, text):
    assert read(tmp_path, name, text).messages == []


def test_a_row_keeps_its_numbers_and_names_its_series(tmp_path):
    text = "epoch,fold,split,time,loss\n1,0,train,12:01,0.5\n1,0,val,12:02,nan\n"
    train, val = read(tmp_path, "out/metrics.csv", text).messages
    assert (train.source, train.step, train.metrics) == (CSV, None, {"epoch": 1, "fold": 0, "loss": 0.5})
    assert (train.context, val.context) == ("out/metrics.csv fold 0 split train", "out/metrics.csv fold 0 split val")
    assert math.isnan(val.metrics["loss"])


def test_nested_keys_are_joined_with_dots(tmp_path):
    [row] = read(tmp_path, "log.jsonl", '{"val": {"loss": 0.5}, "best": true, "mode": "ema"}\n', "val.loss").messages
    assert (row.source, row.metrics, row.context) == (JSON_LINES, {"val.loss": 0.5}, "log.jsonl mode ema")


def test_files_without_the_objective_still_give_names(tmp_path):
    reader = Reader(tmp_path)
    (tmp_path / "a.csv").write_text("epoch,val_los\n1,0.5\n")
    (tmp_path / "b.jsonl").write_text('{"accuracy": 0.5}\n')
    assert reader.finish().messages == []
    assert sorted(reader.logs.names) == ["accuracy", "epoch", "val_los"]


def test_links_are_not_followed(tmp_path):
    trial = tmp_path / "trial"
    trial.mkdir()
    reader = Reader(trial)
    (tmp_path / "log.csv").write_text("val_loss\n1\n")
    (trial / "log.csv").symlink_to(tmp_path / "log.csv")
    (trial / "data").symlink_to(tmp_path)
    assert reader.poll().finish().messages == []


def test_a_score_after_many_rows_without_one_is_found(tmp_path):
    text = "step,name,value\n" + "1,reward,0.5\n" * 50_000 + "2,val_loss,0.25\n"
    assert read(tmp_path, "log.csv", text).scores == [0.25]


@pytest.mark.parametrize("ending", ["\n", ""])
def test_rows_from_before_the_command_are_not_read(tmp_path, ending):
    log = tmp_path / "log.csv"
    log.write_text("epoch,val_loss\n0,0.9\n1,0.1" + ending)
    (tmp_path / "untouched.csv").write_text("epoch,val_loss\n0,0.2\n")
    reader = Reader(tmp_path).poll()
    append(log, "\n0,0.9\n1,0.7\n")
    assert reader.poll().finish().scores == [0.9, 0.7]


def test_a_worker_reads_an_old_log_once_and_again_when_it_is_another(tmp_path, monkeypatch):
    reads = []
    skip = TextFile.skip_present_rows
    monkeypatch.setattr(TextFile, "skip_present_rows", lambda file: reads.append(skip(file)))
    old_logs = OldLogs()
    folder = tmp_path / "first"
    folder.mkdir()
    (folder / "log.csv").write_text("epoch,val_loss\n0,0.9\n")
    assert Reader(folder, old_logs=old_logs).finish().scores == []

    for name, score, count in (("second", 0.5, 1), ("third", 0.25, 2)):
        folder = folder.rename(tmp_path / name)
        reader = Reader(folder, old_logs=old_logs).poll()
        with (folder / "log.csv").open("a") as log:
            log.write(f"{count},{score}\n")
        assert reader.finish().scores == [score]
        assert len(reads) == count


def test_the_only_line_of_an_old_json_log_is_not_read(tmp_path):
    append(tmp_path / "log.txt", '{"val_loss": 0.1}\n')
    reader = Reader(tmp_path)
    append(tmp_path / "log.txt", '{"val_loss": 0.9}\n{"val_loss": 0.7}\n')
    assert reader.finish().scores == [0.9, 0.7]


@pytest.mark.parametrize("polls", [True, False])
@pytest.mark.parametrize("curve", [CURVE, CURVE[:2], [0.9, 0.6, 0.7, 0.25, 0.1]])
def test_an_old_log_that_is_started_over_counts_whole_even_with_the_same_rows(tmp_path, curve, polls):
    log = tmp_path / "log.csv"
    pd.DataFrame({"val_loss": CURVE}).to_csv(log)
    reader = Reader(tmp_path)
    time.sleep(0.02)  # file times are coarse
    for epoch in range(len(curve)):
        pd.DataFrame({"val_loss": curve[: epoch + 1]}).to_csv(log)
        if polls:
            reader.poll()
    assert reader.finish().scores == curve


def test_pandas_extends_an_old_log_by_rewriting_it(tmp_path):
    log = tmp_path / "log.csv"
    pd.DataFrame({"val_loss": np.random.default_rng(0).random(50)}).to_csv(log, index=False)
    reader = Reader(tmp_path)
    for epoch, loss in enumerate(CURVE):
        table = pd.concat([pd.read_csv(log), pd.DataFrame([{"val_loss": loss, f"extra{epoch}": 1}])])
        table["is_best"] = (table.val_loss == table.val_loss.min()).astype(int)
        table.sort_values("val_loss").to_csv(log, index=False)
        assert reader.poll().scores == CURVE[: epoch + 1]
    assert reader.finish().scores == CURVE


def test_a_file_that_holds_only_the_latest_row_gives_each(tmp_path):
    reader = Reader(tmp_path)
    for epoch, loss in enumerate(CURVE):
        (tmp_path / "latest.csv").write_text(f"epoch,val_loss\n{10**epoch},{loss}\n")
        reader.poll()
    assert reader.finish().scores == CURVE


def write_rows(path, rows, rng):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
        return
    with path.open("w", newline="", encoding=rng.choice(["utf-8", "utf-8-sig"])) as file:
        columns = sorted({name for row in rows for name in row})
        writer = csv.DictWriter(file, columns, delimiter=rng.choice(",;\t"), lineterminator=rng.choice(["\n", "\r\n"]))
        writer.writeheader()
        writer.writerows(rows)


def write_in_pieces(path, data, reader, rng):
    with path.open("wb", buffering=0) as file:
        while data:
            if rng.random() < 0.7:
                reader.poll()
            size = rng.choice([1, 2, 7, 30, 200])
            file.write(data[:size])
            data = data[size:]
    reader.poll()


@pytest.mark.parametrize("seed", range(30))
def test_each_row_counts_once_wherever_the_writes_are_cut(tmp_path, seed):
    rng = random.Random(seed)
    name = rng.choice(["log.csv", "log.jsonl"])
    (tmp_path / "trial").mkdir()
    reader = Reader(tmp_path / "trial")
    rows = []
    for _ in range(rng.randint(1, 4)):  # each is a rewrite
        for _ in range(rng.randint(1, 4)):
            rows.append({"loss": rng.random(), "note": rng.choice(["é", 'a "b",\nc', ""])})
            rows.append({"val_loss": rng.choice([0.5, rng.random()]), f"extra{rng.randrange(3)}": 1})
        write_rows(tmp_path / name, rows, rng)
        write_in_pieces(tmp_path / "trial" / name, (tmp_path / name).read_bytes(), reader, rng)
        assert reader.scores == [row["val_loss"] for row in rows[1::2]]
    assert len(reader.finish().scores) == len(rows) / 2


@pytest.mark.slow
def test_lightning_rewrites_its_csv_when_a_column_appears(tmp_path):
    from lightning.pytorch.loggers import CSVLogger

    reader = Reader(tmp_path)
    logger = CSVLogger(tmp_path)
    for step, loss in enumerate(CURVE):
        for metrics in ({"train_loss": 2.0}, {"val_loss": loss}, {f"extra{step}": 1}):
            logger.log_metrics(metrics, step)
            logger.save()
            reader.poll().poll()
    assert reader.finish().series == {"lightning_logs/version_0/metrics.csv": CURVE}


@pytest.fixture(params=["torch.utils.tensorboard", "tensorboardX"])
def summary_writer(request):
    return pytest.importorskip(request.param).SummaryWriter


@pytest.mark.slow
def test_the_scalars_of_a_step_arrive_together_while_the_writer_is_open(tmp_path, summary_writer):
    reader = Reader(tmp_path)
    with summary_writer(str(tmp_path / "wandb/run-1/files")) as writer:
        writer.add_scalar("val_loss", 0.9, 100)
        writer.add_text("note", "text", 100)
        writer.add_histogram("weights", np.arange(9), 100)
        writer.add_scalar("accuracy", 0.1, 100)
        deadline = time.monotonic() + 60
        while not reader.poll().messages and time.monotonic() < deadline:
            writer.flush()
        [message] = reader.messages
    assert (message.source, message.step, message.context) == (TENSORBOARD, 100, "wandb/run-1/files")
    assert message.metrics == {"val_loss": 0.9, "accuracy": 0.1}


@pytest.mark.slow
def test_a_folder_is_one_series_and_hparams_do_not_repeat_it(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("val_loss", 5, 0)
    reader = Reader(tmp_path)
    for step in range(12):
        with SummaryWriter(tmp_path) as writer:
            writer.add_scalar("val_loss", step / 10, step, new_style=step % 2)
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalars("val_loss", {"a": 1, "b": 2}, 0)
        writer.add_hparams({"lr": 0.1}, {"val_loss": 1.1, "final": 3}, run_name="table")
    assert reader.poll().finish().series == {
        "": [step / 10 for step in range(12)],
        "val_loss_a": [1],
        "val_loss_b": [2],
    }
    assert reader.messages[-1].metrics == {"final": 3}


@pytest.mark.slow
def test_lightnings_placeholder_for_the_hparams_table_is_no_score(tmp_path):
    from lightning.pytorch.loggers import TensorBoardLogger

    reader = Reader(tmp_path)
    logger = TensorBoardLogger(tmp_path)
    logger.log_hyperparams({"lr": 0.1}, {"val_loss": 0})
    for step, loss in enumerate(CURVE):
        logger.log_metrics({"val_loss": loss}, step)
    logger.finalize("success")
    assert reader.finish().scores == CURVE


@pytest.mark.slow
def test_events_count_once_wherever_the_writes_are_cut(tmp_path, summary_writer):
    with summary_writer(str(tmp_path / "whole")) as writer:
        for loss in CURVE:
            writer.add_scalar("val_loss", loss)  # always at step 0
    [events] = (tmp_path / "whole").iterdir()
    for seed in range(10):
        folder = tmp_path / str(seed)
        folder.mkdir()
        reader = Reader(folder)
        write_in_pieces(folder / events.name, events.read_bytes(), reader, random.Random(seed))
        assert reader.finish().scores == CURVE


@pytest.mark.slow
def test_tensorboard_is_imported_only_for_an_event_file_and_torch_never(tmp_path):
    program = """
import pathlib, sys
from tuner.runners.command.log_files.watcher import LogFiles, OldLogs
logs = LogFiles([pathlib.Path()], "loss", OldLogs())
assert "tensorboard" not in sys.modules
pathlib.Path("events.out.tfevents.1").write_text("not an event file at all")
assert not list(logs.finish())
assert "tensorboard" in sys.modules and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.parametrize("copy", [shutil.copy, shutil.copy2, shutil.move])
def test_a_copy_of_an_old_log_gives_only_what_is_added_to_it(tmp_path, copy):
    from tensorboard.summary import Writer

    writer = Writer(str(tmp_path / "old"))
    writer.add_scalar("val_loss", 0.01, step=0)
    writer.close()
    (tmp_path / "old/log.csv").write_text("epoch,val_loss\n0,0.02\n")
    reader = Reader(tmp_path)
    shutil.copytree(tmp_path / "old", tmp_path / "backup", copy_function=copy)
    assert reader.poll().scores == []
    append(tmp_path / "backup/log.csv", "1,0.5\n")
    assert reader.finish().scores == [0.5]


@pytest.mark.parametrize("back_up", [os.replace, shutil.copy, shutil.copy2])
def test_a_backup_over_an_older_backup_gives_nothing(tmp_path, back_up):
    (tmp_path / "old.csv").write_text("epoch,val_loss\n0,0.125\n")
    (tmp_path / "log.csv").write_text("epoch,val_loss\n0,0.02\n")
    reader = Reader(tmp_path)
    back_up(tmp_path / "log.csv", tmp_path / "old.csv")
    (tmp_path / "log.csv").write_text("epoch,val_loss\n0,0.5\n")
    assert reader.poll().finish().series == {"log.csv": [0.5]}


def test_a_copy_from_elsewhere_is_known_by_its_time(tmp_path):
    reader = Reader(tmp_path)
    (tmp_path / "log.csv").write_text("epoch,val_loss\n0,0.02\n")
    os.utime(tmp_path / "log.csv", (time.time() - 60,) * 2)
    assert reader.finish().scores == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.jsonl", '{"training": true, "loss": 1}\n{"training": false, "loss": 2}\n'),
        ("m.csv", "is_val,loss\nFalse,1\nTrue,2\n"),
        ("m.csv", "is_train,loss\n1,1\n0,2\n"),
    ],
)
def test_a_switch_names_a_rows_phase(tmp_path, name, text):
    assert read(tmp_path, name, text, "loss").series == {f"{name} training": [1], f"{name} validation": [2]}


def test_a_cell_without_digits_is_no_score(tmp_path):
    assert read(tmp_path, "m.csv", "epoch,val_loss\n0,1234.5\n1,N/A\n2,7\n").scores == [1234.5, 7]


@pytest.mark.parametrize("cell", ['"1,234"', '"1,234.5"', "1,234.5", "0,25", "0.5 (best)"])
def test_a_score_that_is_not_a_number_is_an_error(tmp_path, cell):
    with pytest.raises(TaskError, match=r"m\.csv has .* for val_loss, which is not a number"):
        read(tmp_path, "m.csv", f"epoch,val_loss\n0,{cell}\n1,7\n")


def test_a_broken_line_with_a_score_is_an_error(tmp_path):
    with pytest.raises(TaskError, match="valid JSON"):
        read(tmp_path, "m.jsonl", '{"val_loss": 0.9}\n{"val_loss": 0.7,}\n')
