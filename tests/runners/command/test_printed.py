import io
import math
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tqdm import tqdm

from tests.runners.command.listening import evaluations, listener_for
from tuner.runners.command.execution import Output


def scores(output, metric="val_loss", pattern=None):
    """The scores in some output, which have to be the same however it is cut into pieces."""
    whole, bytewise = ([row[metric] for row in evaluations(output, metric, pattern, size)] for size in (1 << 16, 1))
    assert repr(whole) == repr(bytewise)
    return whole


@pytest.mark.parametrize(
    "line",
    [
        "val_loss=0.25",
        "val_loss: 0.25\n",
        "val_loss =\t.25\r\n",
        "val_loss:2.5e-01,acc:0.9\n",
        "val_loss: +25E-2.\n",
        "Epoch 3/10 - 2s - loss: 0.5 - val_loss: 0.25 - val_acc: 0.9\n",
        "INFO:root:val_loss=0.25\n",
        "[2026-01-02 10:11:12,345][__main__][INFO] - epoch=1|val_loss=0.25|lr=1e-3\n",
        "\x1b[1;32mval_loss\x1b[0m=\x1b[36m0.25\x1b[0m\n",
        '{"epoch": 1, "val_loss": 0.25}\n',
        'metrics {"train": {"val_loss": 9}, "val_loss": 0.25}\n',
        "{'loss': 0.5, 'val_loss': 0.25, 'epoch': 1.0}\n",
        "{'val_loss': '0.25', 'epoch': '1'}\n",
        "{'val_loss': np.float64(0.25)}\n",
        "val_loss: tensor(0.2500, device='cuda:0')\n",
        "best_val_loss=0.1 val_loss_ema=0.2 train/val_loss=0.3 a.val_loss=1 val_loss=0.25\n",
        "best val_loss: 0.1, val_loss: 0.25\n",
        "evaluating...val_loss=0.25 (↓)\n",
        "val_loss=0.25\rDone.\n",
        b"caf\xe9 \xff val_loss=0.25\n",
    ],
)
def test_a_score_is_read_as_people_print_it(line):
    assert scores(line) == [0.25]


@pytest.mark.parametrize(
    "line",
    [
        "best_val_loss=0.1",
        "val_loss2=0.1 xval_loss=1 val_loss/std=3 Val_loss=2",
        "val_loss improved from 0.5 to 0.3",
        "saved to checkpoints/epoch=3-val_loss=0.32.ckpt",
        "val_loss: information is missing; val_loss=None; val_loss: 1.2.3",
        '{"monitor": "val_loss", "patience": 3, "val_loss": null}',
    ],
)
def test_other_names_and_words_are_no_score(line):
    assert scores(line) == []


@pytest.mark.parametrize(
    ("line", "metric", "expected"),
    [
        ("train/loss=1 val/loss=2 loss=3", "val/loss", 2),
        ("train/loss=1 val/loss=2 loss=3", "loss", 3),
        ("train loss: 1, val loss: 2", "loss", 2),
        ("Train Loss: 1, Val Loss: 2", "Train Loss", 1),
        ("Test accuracy: 93.5%", "accuracy", 93.5),
        ("Average loss: 0.04, Accuracy: 9871/10000 (99%)", "Accuracy", 0.9871),
        ("[3]\tvalidation_0-rmse:0.5\tvalidation_1-rmse:0.75", "validation_1-rmse", 0.75),
        ("Acc@1: 71.2 Acc@5: 90.1", "Acc@5", 90.1),
        ("mAP(0.5) = 0.61", "mAP(0.5)", 0.61),
        ('{"val": {"loss": 2}}', "val.loss", 2),
        ("reward=-1,234.5", "reward", -1234.5),
        ("reward=1,234,567", "reward", 1234567),
        ("loss=0,25.", "loss", 0.25),
        ("loss=-0,250", "loss", -0.25),
        ("loss=1,2500e-1", "loss", 0.125),
        ("reward=1,0.5", "reward", 1),
        ("reward=\N{MINUS SIGN}3", "reward", -3),
        ("latency=12ms", "latency", 12),
        ("损失: 0.5", "损失", 0.5),
        ("loss=-inf", "loss", -math.inf),
        ('{"loss": Infinity}', "loss", math.inf),
    ],
)
def test_names_and_numbers_of_every_shape(line, metric, expected):
    assert scores(line, metric) == [expected]


@pytest.mark.parametrize("line", ["val_loss=nan", "val_loss: NaN,", '{"val_loss": NaN}', "val_loss=-nan"])
def test_nan_is_a_score(line):
    assert repr(scores(line)) == "[nan]"


def test_the_other_metrics_of_the_line_come_along():
    assert evaluations("Epoch: 1/5 | train loss: 0.5 | val_loss=0.25 | val/acc: 90%") == [
        {"Epoch": 1, "train loss": 0.5, "val_loss": 0.25, "val/acc": 90}
    ]


def test_equal_scores_on_separate_lines_all_count():
    assert scores("1/3 val_loss=1\n2/3 val_loss=1\n3/3 val_loss=1\n") == [1, 1, 1]


def test_a_line_about_the_best_so_far_counts_only_where_there_is_no_other():
    assert scores("val_loss: 2\nNew best val_loss: 2\nval_loss: 3\n") == [2, 3]
    assert scores("Best val_loss: 2\n") == [2]


def test_a_pattern_replaces_the_name():
    assert scores("error=5\nThe error is 1.5e-2 today\nThe error is unknown\n", "error", r"error is (\S+)") == [0.015]


def test_a_bar_counts_as_it_was_last_drawn():
    out = io.StringIO()
    for leave in (True, False):
        for running in ([0.1, 0.9, 0.5], [0.2, 0.8, 0.4]):
            with tqdm(total=3, file=out, mininterval=0, leave=leave) as bar:
                for value in running:
                    bar.update()
                    bar.set_postfix(val_loss=value)
    assert scores(out.getvalue()) == [0.5, 0.4, 0.5, 0.4]


def test_a_bar_that_names_its_epoch_counts_once_for_each():
    out = io.StringIO()
    with tqdm(total=2, file=out, mininterval=0) as bar:
        for epoch, score in enumerate([0.5, 0.3, 0.4]):
            bar.reset()
            bar.set_description(f"Epoch {epoch}")
            bar.update(2)
            out.write("\n\rValidation: 100%|##| 1/1\r\x1b[A")  # as Lightning does, with the last epoch's score showing
            bar.set_postfix(val_loss=score)
    assert scores(out.getvalue()) == [0.5, 0.3, 0.4]


def test_a_display_of_several_lines_counts_each_score_once():
    frames = [
        f"\r\x1b[2K\x1b[1A\x1b[2KEpoch {epoch}/3 ━━ 16/16 val_loss: {score}\nValidation ━━ {done}/16"
        for epoch, score in enumerate([0.5, 0.3, 0.4])
        for done in (2, 9, 16)
    ]
    assert scores("".join(frames)) == [0.5, 0.3, 0.4]


def test_a_bar_that_repeats_a_printed_score_adds_nothing():
    out = io.StringIO()
    with tqdm(total=3, file=out, mininterval=0) as bar:
        for score in (0.5, 0.3, 0.4):
            bar.write(f"val_loss={score}", file=out)
            bar.set_postfix(val_loss=score)
            bar.update()
    assert scores(out.getvalue()) == [0.5, 0.3, 0.4]


def test_a_bar_that_gains_the_score_at_its_end_always_counts():
    epoch = "\r1/2 [=>.] - loss: 0.9" + "\b" * 20 + "\r2/2 [===] - loss: 0.8 - val_loss: 0.5\n"
    assert scores(epoch * 2) == [0.5, 0.5]


def test_an_overwritten_line_that_counts_nothing_gives_each_new_value():
    assert scores("val_loss=3\rval_loss=3\rval_loss=2\r") == [3, 2]


def test_the_two_streams_do_not_break_each_others_lines():
    output = [("stdout", "val_loss=0."), ("stderr", "9 warnings\nval_loss=1\n"), ("stdout", "25\n")]
    assert evaluations(output) == [{"val_loss": 1}, {"val_loss": 0.25}]


@given(st.floats(allow_nan=False), st.sampled_from(["{!r}", "{:e}", "{:.4f}", "{:G}"]), st.integers(1, 30))
def test_any_float_comes_back(value, style, piece):
    text = style.format(value)
    assert evaluations(f"step=1, val_loss={text}, x=2\n", piece=piece)[0]["val_loss"] == float(text)


@given(st.text('val_os=: 0123.,/e-+%|[{}"\r\n\b\x1b', max_size=60))
def test_no_output_is_an_error(text):
    listener = listener_for("val_loss")
    listener.on_output(Output("stdout", f"val_loss{text}\nval_loss={text}\nlast val_loss=7\n".encode()))
    assert [found.values[0].number for found in listener.chooser.candidates if "last" in found.name] == [7]


@pytest.mark.parametrize("filler", [b"x", b"some line\n", b"\r 5%|#| 1/20"])
def test_memory_stays_flat(filler):
    listener = listener_for("val_loss")
    chunk = Output("stdout", filler * (65536 // len(filler)))
    tracemalloc.start()
    for _ in range(100):
        listener.on_output(chunk)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6
    listener.on_output(Output("stdout", b" val_loss=1\n"))
    listener.finish()
    assert [candidate.values[0].number for candidate in listener.chooser.conclude()] == [1]


def test_the_end_of_the_output_and_its_names_are_kept_for_errors():
    listener = listener_for("val_loss")
    output = b"lr=0.1\n" + b"filler\n" * 20_000 + b"\r1/2\r2/2\n\x1b[31mVal Loss: 3 val/acc=1\x1b[0m\n"
    listener.on_output(Output("stdout", output))
    assert listener.transcript.last_lines(2) == ["2/2", "Val Loss: 3 val/acc=1"]
    assert listener.names == ["Val Loss", "val/acc", "lr"]


@pytest.mark.parametrize(
    ("metric", "output", "expected"),
    [
        ("val loss", "step 250: train loss 1.9632, val loss 2.0715\n", [2.0715]),
        ("loss", "| end of epoch 1 | time: 50.1s | valid loss  5.54 | valid ppl 254.68\n", [5.54]),
        ("val_loss", "epoch 2 val_loss 3.0e-01 val_acc 0.9\n", [0.3]),
        ("val_loss", "stop if val_loss 5 times\nval_loss 0.1 is the goal\nbest_val_loss 0.2\n", []),
        ("val_loss", "val_loss: 0.4\nsaved at val_loss 0.4\nval_loss: 0.3\n", [0.4, 0.3]),
    ],
)
def test_spaces_alone_separate_a_name_from_its_score_but_not_in_prose(metric, output, expected):
    assert scores(output, metric) == expected
