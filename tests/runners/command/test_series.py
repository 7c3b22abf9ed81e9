"""Which of several series is the score."""

import re
import shlex

import pytest

import tuner
from tests.runners.command.listening import evaluations
from tests.support import runs_of
from tuner.runners.command.inbox import Message

SEARCH = {
    "objective": {"metric": "acc", "mode": "max"},
    "search": {"method": "queue"},
    "runs": runs_of({"x": 1}, {"x": 2}),
}


def curve(output, metric="acc", **objective):
    found = evaluations(output, metric, **objective)
    return found and [metrics[metric] for metrics in found]


def twice(form):
    """Two epochs, in which the true values are 0.6 and 0.7, and the others 0.9 and 0.99."""
    return form.format(e=1, true=0.6, other=0.9) + form.format(e=2, true=0.7, other=0.99)


@pytest.mark.parametrize(
    "form",
    [
        "train loss: 0.1 acc: {other}\nval loss: 0.2 acc: {true}\n",
        "Train Loss: 0.1 | acc: {other} | Val Loss: 0.3 | acc: {true}\n",
        "[{e}]\ttraining's acc: {other}\tvalid_1's acc: {true}\n",
        "step {e}0 acc={other}\nepoch {e} | valid | acc {true}\n",
        "epoch {e} val acc {true}, test acc {other}\n",
        "epoch {e} train acc {other}, test acc {true}\n",
        "epoch {e} train_loss=0.1 acc={true}\n",
        "acc (train/val): {other}/{true}\n",
        "epoch {e} acc {other}\nTest acc {true}\n",
        "[{e}]\ttrain-acc:{other}\teval-acc:{true}\n",
        "Evaluating on the training set\nacc: {other}\nEvaluating on the held-out set\nacc: {true}\n",
        "Saving a checkpoint with acc {other}\nepoch {e} acc {true}\n",
        "Episode {e}\tLast acc: {other}\tAverage acc: {true}\n",
        "acc: {other} (val: {true})\n",
        "val acc: 0.1 -> {true}\n",
        "val acc (top-1)：{true}\n",
        "dev=cuda step {e} (next eval in 9 steps) acc={other}\nval acc={true}\n",
        "acc={other} split=train\nacc={true} split=dev\n",
        "acc: {other} on the training set\nacc: {true} on the validation set\n",
        '{{"train": {{"acc": {other}}}, "val": {{"acc": {true}}}}}\n',
        "Epoch {e}\n---\nTraining\nacc: {other}\nacc: 0.8\nValidation\nacc: {true}\n",
        "acc: {true}, top5 acc: {other}\n",
        "Test: [0/1] acc {other} ({other})\nTest: [1/1] acc 0.1 ({true})\n",
        "Epoch: [{e}][0/1] acc 0.2 ({other})\nTest: [0/9] acc 0.1 (0.1)\n * acc {true}\n",
        "Test: [0/2] acc: 0.1 (0.1)\nAveraged stats: acc: {other} ({true})\n",
        "[rank1] acc={other}\n[rank0] acc={true}\n",
        "epoch {e} acc: {true}\nINFO:root:epoch {e} acc: {true}\n",
        "epoch {e} acc: {true}\nepoch {e} acc: {true}\n",
        "\r 1/2 acc={other}\r 2/2 acc={true}\n",
        "\rEpoch {e}: 1/2 acc=0.1a warning\n\rEpoch {e}: 2/2 acc={true}\n",
        "[==] acc: {other}\b\b\b\b\b\b\b\b\b\b\b\b1/2\r[==] acc: {true} \b\b\b\b\b\b\b\b\b\b\b\b\b\b2/2\n",
        "acc=[{true}] all acc=[{other}, 0.1]\n",
        "Episode {e}\tsteps: 9\tacc: {true}\n",
        "epoch,loss,acc\n{e},0.1,{true}\n",
        "| epoch | split | acc |\n|---|---|---|\n| {e} | train | {other} |\n| {e} | val | {true} |\n",
        "  Class  Images     acc: 100%|##| 1/1\n    all     128     {true}\n",
        "metric   train   valid\nacc      {other}     {true}\n",
        "| train/ | |\n|  acc | {other} |\n| eval/ | |\n|  acc | {true} |\n------\n",
    ],
)
def test_the_true_curve_is_found(form):
    assert curve(twice(form)) == [0.6, 0.7]


@pytest.mark.parametrize(
    "around",
    [
        "Best acc: inf\n{}",
        "settings:\n  acc: 0.99\n{}",
        "Namespace(acc=0.99)\n{}",
        "Sanity check acc: 0.99\n{}",
        "epoch -1 acc: 0.99\n{}",
        "epoch 0 acc: -inf\n{}",
        "Baseline validation acc: 0.99\n{}",
        "{}Done. Best acc: 0.7\n",
        "Monitoring acc\nseed 3\n{}",
    ],
)
def test_what_comes_before_or_after_training_is_no_score(around):
    assert curve(around.format(twice("epoch {e} acc: {true}\n"))) == [0.6, 0.7]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("fold 1 val acc 0.9\nfold 2 val acc 0.3\nmean acc 0.6\n", [0.6]),
        ("acc: 0.9\nacc: 0.3\nAverage acc: 0.6\n", [0.6]),
        ("warm-up epoch 1 acc 0.5\nepoch 2 acc 0.6\nepoch 3 acc 0.7 saved\n", [0.5, 0.6, 0.7]),
        ("epoch  acc     time\n1      0.6     3s  *\n2      0.7\n", [0.6, 0.7]),
        ("| epoch | 1 | 2 |\n| acc | 0.6 | 0.7 |\n", [0.6, 0.7]),
        ("[1]\tvalid's acc: 0.7\n[2]\tvalid's acc: 0.6\nBest iteration:\n[1]\tvalid's acc: 0.7\n", [0.7, 0.6]),
        ("epoch 1 acc 0.7125\nepoch 2 acc 0.6125\nBest validation acc: 0.7125\n", [0.7125, 0.6125]),
        ("\rEpisode 1 acc: 0.9\rEpisode 2 acc: 0.6\n\rEpisode 3 acc: 0.9\rEpisode 4 acc: 0.7\n", [0.6, 0.7]),
        ("\rstep 1 acc: 0.6\rstep 2 acc: 0.7\n", [0.6, 0.7]),
        ("val acc 0.912\nval acc 0.312\nacc over subjects\nresult acc 0.612\n", [0.612]),
        ("{'val acc': 0.99}\n{'val acc': 0.6, 'epoch': 1}\n{'val acc': 0.7, 'epoch': 2}\n", [0.6, 0.7]),
        ("Sanity check\nval acc 0.99\nval acc 0.6\nval acc 0.7\n*** Test ***\nval acc 0.99\n", [0.6, 0.7]),
        ("epoch 1 val acc 0.6\nepoch 2 val acc 0.7\nepoch 2 val acc 0.99\nTest acc 0.9\n", [0.6, 0.7]),
        ("[warmup] epoch 1 acc 0.6\n[main] epoch 2 acc 0.7\n", [0.6, 0.7]),
        ("CV acc: [0.9, 0.3]\nCV acc: 0.6 +/- 0.3\n", [0.6]),
        ("step 1 acc 0\nstep 2 acc 17, lr 0.1\n", [0, 17]),
        ("global_step=8, acc=1\nglobal_step=8, acc=2\nglobal_step=16, acc=3\n", [1, 2, 3]),
        ("\rEpoch:  0%| | 0/2 [?]\rEpoch: 50%|#| 1/2 [acc=0.6]\rEpoch: 100%|#| 2/2 [acc=0.7]\n", [0.6, 0.7]),
        ("Training step 1: loss=1, acc=0.6\nTraining step 2: loss=1, acc=0.7\n", [0.6, 0.7]),
    ],
)
def test_other_shapes_of_output(output, expected):
    assert curve(output) == expected


@pytest.mark.parametrize(
    "output",
    [
        twice("val student acc {true}\nval teacher acc {other}\n"),
        twice("valid_0's acc: {other}\tvalid_1's acc: {true}\n"),
        twice("epoch {e} acc {other}\nepoch {e} acc {true}\n"),
        twice("epoch {e} acc {other}\nval batch 1 acc 0.1\nval batch 2 acc {true}\n"),
        twice("class 0 acc {other}\nclass 1 acc {true}\n"),
        twice("\r1/9 acc=0.1\r9/9 acc={other}\n\r1/2 acc=0.1\r2/2 acc={true}\n"),
        twice("acc {other}\nEvaluating\nacc 0.1\nacc {true}\n"),
        twice("epoch {e} acc {true}\n") + twice("epoch {e} acc {other}\n"),
        twice("train acc: {other}\n"),
        twice("epoch {e} acc {other}\n") + "Test acc 0.6\n",
        twice("val acc {true} on cifar10\nval acc {other} on cifar100\n"),
        twice("Checking 50000 images\nacc {other}\nChecking 10000 images\nacc {true}\n"),
        twice("val acc {other}\nval acc 0.1\nepoch {e} acc {true}\n"),
        "{'acc': [0.6]}\n{'acc': [0.6, 0.7]}\n",
        "fold 1 acc 0.9\nfold 2 acc 0.3\n",
        "epoch 1 acc 0.5\nepoch 2 new best acc 0.6\nepoch 3 acc 0.4\n",
    ],
)
def test_no_rule_decides(output):
    assert curve(output) is None


def test_one_untitled_bar_with_a_validation_score_is_the_loop_over_the_epochs():
    drawings = [(0, ""), (0, "val_acc=0.6"), (1, "val_acc=0.6"), (1, "val_acc=0.7"), (2, "val_acc=0.7")]
    bar = "".join(f"\r{50 * done}%|#| {done}/2 [{shown}]" for done, shown in drawings) + "\n"
    assert curve(bar, "val_acc") == [0.6, 0.7]
    assert curve(bar * 3, "val_acc") == [0.7] * 3


def test_a_setting_selects_a_series_by_its_name_or_by_some_of_its_words():
    output = twice("val student acc {true}\nval teacher acc {other}\n")
    assert curve(output, series="printed val teacher acc") == [0.9, 0.99]
    assert curve(output, series="student") == [0.6, 0.7]
    assert curve(output, series="pupil") is None


def logged(source, *values, **fields):
    return [Message(source, {"acc": value}, step=step, **fields) for step, value in enumerate(values)]


@pytest.mark.parametrize(
    "output",
    [
        [("stdout", "acc: 0.1\nacc: 0.2\n"), *logged("wandb.log", 0.6, 0.7), *logged("tensorboard", 0.9)],
        [
            *logged("tensorboard", 0.9, 0.99, context="tb/train"),
            *logged("tensorboard", 0.6, 0.7, context="tb/validation"),
        ],
        [*logged("tensorboard", 0.9, 0.99, context="train"), ("stdout", "acc: 0.6\nacc: 0.7\n")],
        [*logged("wandb.log", 0.9, context="folds", is_part=True), *logged("wandb.log", 0.6, 0.7)],
        [*logged("csv", 0.6, 0.7, context="a.csv"), *logged("csv", 0.6, 0.7, context="copy.csv")],
    ],
)
def test_a_structured_source_beats_text_if_it_has_a_whole_series(output):
    assert curve(output) == [0.6, 0.7]


def test_an_unlabelled_log_file_does_not_beat_a_printed_validation_score():
    assert curve([*logged("tensorboard", 0.9, 0.99, 0.98, 0.97), ("stdout", twice("val acc {true}\n"))]) is None


def test_a_validation_outside_lightnings_fit_is_not_its_curve():
    calls = [("validate", 0, 0.9), ("", 0, 0.6), ("", 1, 0.7), ("validate", 2, 0.99)]
    output = [Message("lightning.log", {"val_acc": value, "epoch": e}, context=context) for context, e, value in calls]
    assert curve(output, "val_acc") == [0.6, 0.7]


def test_logged_folds_and_tables_of_predictions_are_not_taken_for_the_score():
    folds = [*logged("lightning.log", 0.9, 0.8), *logged("lightning.log", 0.3, 0.4, context="fit 2")]
    assert curve(folds) is None
    assert curve([*folds, ("stdout", "mean acc 0.6\n")]) == [0.6]
    rows = [Message("csv", {"acc": value}, context="per_class.csv") for value in (0.1, 1.0)]
    assert curve([*rows, ("stdout", twice("acc: {true}\n"))]) is None


def test_metrics_that_are_logged_one_by_one_stay_with_their_step():
    calls = [("loss", 5, 9), ("acc", 0.6, 10), ("size", 1, 10), ("size", 2, 20), ("acc", 0.7, 20), ("f1", 3, 20)]
    output = [Message("mlflow.log_metric", {name: value}, step=step) for name, value, step in calls]
    assert evaluations(output, "acc") == [{"loss": 5, "acc": 0.6, "size": 1}, {"size": 2, "acc": 0.7, "f1": 3}]


def shell(script):
    return ["sh", "-c", script, "${x}"]


def scores_of(run):
    return [trial["scores"] for trial in run.status()["trials"]]


@pytest.mark.slow
def test_an_undecided_search_lists_the_candidates_and_goes_on_with_the_setting(project):
    project.write(SEARCH, command=shell("for e in 1 2; do echo val student acc 0.$e$0; echo val teacher acc 0.9; done"))
    error = project.call("tune-run", "search.yaml", "--address", "inline", code=1).stderr
    assert "val student acc 0.11" in error
    assert scores_of(tuner.open_run(project.run)) == [[]]
    (setting,) = shlex.split(re.search(r'objective.series="[^"]*student[^"]*"', error)[0])
    output = project.call("tune-run", "search.yaml", "--address", "inline", setting).stdout
    assert "Scores come from `printed val student acc`, as in: val student acc 0.11" in output
    assert scores_of(tuner.open_run(project.run)) == [[0.11, 0.21], [0.12, 0.22]]
    with pytest.raises(tuner.InputError, match=r"objective\.series"):
        project.inline(("objective.series", "teacher"))


def test_an_undecided_search_does_not_wait_for_the_end_of_training(project):
    project.write(SEARCH, command=shell("for e in 1 2 3; do echo val a acc 0.$e; echo val b acc 0.9; done; sleep 300"))
    assert scores_of(project.inline()) == [[]]


@pytest.mark.parametrize(
    "limits",
    [{}, {"loop": {"length": "2 epochs"}}, {"search": {"target": 0.9}}, {"search": {"budget": "4 epochs"}}],
    ids=str,
)
@pytest.mark.slow
def test_training_values_that_come_first_are_taken_back_and_reach_no_limit(project, limits):
    steps = "for s in 1 2 3 4 5; do echo step $e$s acc=0.99; sleep 0.03; done"
    project.write(SEARCH, command=shell(f"for e in 1 2; do {steps}; echo val acc=0.$e$0; done"), **limits)
    run = project.inline()
    assert scores_of(run) == [[0.11, 0.21], [0.12, 0.22]]
    assert list(tuner.open_run(run).curves()["acc"]) == [0.11, 0.21, 0.12, 0.22]


def test_a_trial_without_the_runs_series_does_not_fall_back_on_another(project):
    project.write(SEARCH, command=shell("echo step 1 acc=0.99; test $0 = 2 || echo val acc=0.5"))
    first, second = project.inline().status()["trials"]
    assert (first["scores"], second["state"], second["scores"]) == ([0.5], "failed", [])
    assert "without giving the run's series, `printed val acc`" in second["reason"]


def test_a_first_trial_that_never_validates_does_not_fix_the_series(project):
    script = "for e in 1 2; do echo step $e acc=0.99; test $0 = 1 && exit; echo val acc=0.$e; done"
    run = project.write(SEARCH, command=shell(script)).inline()
    assert [(trial["state"], trial["scores"]) for trial in run.status()["trials"]] == [
        ("failed", []),
        ("completed", [0.1, 0.2]),
    ]
    assert run.status()["objective"]["series"]["name"] == "printed val acc"


def test_series_that_agree_only_in_the_first_trial_stop_the_search_later(project):
    script = "for e in 1 2; do echo val a acc 0.${e}1; echo val b acc 0.$e$0; done"
    project.write(SEARCH, command=shell(script.replace("${e}", "$e''")))
    assert scores_of(project.inline()) == [[0.11, 0.21], []]
    assert scores_of(project.inline(("objective.series", "b"))) == [[0.11, 0.21], [0.12, 0.22]]


def test_a_score_from_before_training_is_on_the_curve_but_never_the_trials(project):
    run = project.write(
        SEARCH, command=shell("echo step 0 acc=0.9; echo step 50 acc=0.$0; echo step 100 acc=0")
    ).inline()
    assert [(trial["scores"], trial["score"]) for trial in run.status()["trials"]] == [
        ([0.9, 0.1, 0], 0.1),
        ([0.9, 0.2, 0], 0.2),
    ]


def test_a_reference_that_says_how_long_it_trains_is_not_taken_for_endless(project):
    script = "for e in $(seq 400); do echo Epoch $e/400 acc=$((e > 300 ? 9 : e > 2 ? 3 : e)); done"
    search = {"method": "random", "trials": 1}
    run = project.write(SEARCH, command=shell(script), space={"allocate|x": [1, 2]}, search=search).inline()
    assert (run.best()["state"], run.best()["score"]) == ("completed", 9)


def test_a_word_that_differs_between_trials_does_not_hide_the_series(project):
    project.write(SEARCH, command=shell("n=$(echo $0 | tr 12 ab); echo run_$n train acc=0.9; echo run_$n val acc=0.$0"))
    assert scores_of(project.inline()) == [[0.1], [0.2]]


@pytest.mark.parametrize("fix", [("objective.metric", "val_acc"), ("command", "echo acc=0.5 ${x}")])
def test_a_search_without_a_score_accepts_the_advised_fix(project, fix):
    assert scores_of(project.write(SEARCH, command="echo val_acc=0.5 ${x}").inline()) == [[]]
    assert scores_of(project.inline(fix)) == [[0.5], [0.5]]


def test_a_log_file_gives_the_curve_with_its_steps(project):
    script = 'echo acc=0.9; printf "step,acc\\n100,0.$0\\n200,0.5\\n" > $1/log.csv'
    run = project.write(SEARCH, command=[*shell(script), "${trial_dir}"]).inline()
    curves = tuner.open_run(run).curves()
    assert (list(curves["acc"]), list(curves["steps"])) == ([0.1, 0.5, 0.2, 0.5], [100, 200, 100, 200])
