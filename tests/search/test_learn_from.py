import random

import numpy as np
import optuna
import pytest

from tests.search.simulated import QUICK, search_file, simulate
from tuner.errors import InputError
from tuner.methods.surrogate.encoding import Encoding
from tuner.spec.search_file import load_search

CLEAN = "x,y,score\n0.5,1024,0.75\n0.25,8,0.5\n"
SPACE = {"allocate|x": {"uniform": [0, 1]}, "allocate|y": {"logint": [1, 2048]}}


def read(folder, text, space=SPACE, **changes):
    (folder / "past.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    file = search_file(folder, search={"learn_from": "past.csv"}, **changes)
    (earlier,) = load_search(file, [("space", space)], open_task=False).earlier
    return [(result.params, result.value) for result in earlier.results]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "sep=;\nMy results;;\n\nX;Y;Score;Notes\n0,5;1024;0,75;good, really\n;;;\n0,25;8;0,5\nTotal;;1,25\n",
        'score , y , x\n75%, "1024", .5\n50 %,8,2.5E-01\n,1,1\n# the end\n',
        "number\tvalue\tparams_x\tparams_y\n0\t0.75\t0.5\t1024\n1\t0.5\t0.25\t8.0\n2\tN/A\t1\t1",
    ],
)
def test_a_table_reads_alike_however_it_was_saved(tmp_path, text):
    assert read(tmp_path, text) == [({"x": 0.5, "y": 1024}, 0.75), ({"x": 0.25, "y": 8}, 0.5)]


NESTED = {"allocate|optim.lr": {"uniform": [0, 1]}, "allocate|loss": ["mse", None]}
LOSS = {"objective": {"metric": "loss", "mode": "min"}, "base": {"optim": {"lr": 0.1}, "loss": "mse"}}


@pytest.mark.parametrize(
    "text",
    [
        "loss,lr,config/optim/lr,config/loss\n0.25,0.01,0.5,mse\n",  # Ray Tune, with the decayed rate as a result
        "loss,config/train_loop_config/optim/lr,config/train_loop_config/loss\n0.25,0.5,mse\n",
        "status,metrics.loss,metrics.lr,params.loss,params.optim.lr\nFINISHED,0.25,0.01,mse,0.5\n",  # MLflow
        ",summary,config,name\n0,\"{'loss': 0.25, 'a': nan}\",\"{'optim': {'lr': 0.5}, 'loss': 'mse'}\",x\n",  # W&B
        "number,score,optim.lr,loss\n0,0.25,0.5,mse\n",  # tuner status --csv
    ],
)
def test_another_tuners_settings_are_told_from_its_results(tmp_path, text):
    assert read(tmp_path, text, space=NESTED, **LOSS) == [({"optim.lr": 0.5, "loss": "mse"}, -0.25)]


@pytest.mark.parametrize(
    ("values", "names", "attributes"),
    [([0.25], None, {}), ([0.25], ["loss"], {}), ([0.9], None, {"loss": 0.25}), ([0.9, 0.25], ["acc", "loss"], {})],
)
@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_optunas_table_is_read_by_the_column_with_the_metrics_name(tmp_path, values, names, attributes):
    study = optuna.create_study(directions=["minimize"] * len(values))
    if names:
        study.set_metric_names(names)
    study.enqueue_trial({"optim.lr": 0.5, "loss": None}, user_attrs=attributes)
    trial = study.ask()
    trial.suggest_float("optim.lr", 0, 1)
    trial.suggest_categorical("loss", ["mse", None])
    study.tell(trial, values)
    text = study.trials_dataframe().to_csv()
    assert read(tmp_path, text, space=NESTED, **LOSS) == [({"optim.lr": 0.5, "loss": None}, -0.25)]


def test_choices_are_matched_and_a_crash_ranks_last(tmp_path):
    space = {"allocate|x": ["Adam", None, True], "allocate|y": {"choice": [[1, 2], [3]]}}
    text = 'x,y,score\nadam,"(1, 2)",1\nNone,[3],nan\nTRUE,[3],2\n'
    assert read(tmp_path, text, space=space, objective={"mode": "min"}) == [
        ({"x": "Adam", "y": [1, 2]}, -1),
        ({"x": None, "y": [3]}, -float("inf")),
        ({"x": True, "y": [3]}, -2),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (CLEAN.replace("score", "acc"), "past.csv:1: no column is named 'score'; there are x, y, acc"),
        (CLEAN.replace("0.25", "quarter"), "past.csv:3: x: 'quarter' is not a number"),
        (CLEAN.replace("0.25", "#DIV/0!"), "past.csv:3: x: '#DIV/0!' is not a number"),
        (CLEAN.replace("0.75", "0,75"), "past.csv:2: this row has more cells"),
        ("x;y;score\n1;1,024;3\n", "past.csv:2: y: in '1,024', the mark may be decimal"),
        ("x;y;score\n0,5;1.024;3\n", "past.csv:2: y: in '1.024', the mark may be decimal"),
        (CLEAN.replace("1024", "1 024"), "past.csv:2: y: '1 024' is not a number. Write it like 1024"),
        ("config/a/x,config/b/x,score\n1,1,1\n", "two columns have this name, 'config/a/x' and 'config/b/x'"),
        ("x,x,score\n1,1,1\n", "two columns have this name"),
        ("x,y,score\n", "holds no result"),
        ("", "no row names the columns"),
        (f"Résumé\n{CLEAN}".encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused_with_the_cause(tmp_path, text, expected):
    with pytest.raises(InputError) as caught:
        read(tmp_path, text)
    assert expected in str(caught.value)


def test_what_a_table_cannot_tell_is_warned_of(tmp_path, caplog):
    read(tmp_path, "x,score\nadam,1\nsdg,2\n", space={**SPACE, "allocate|x": ["adam", "sgd"]})
    assert "no values for y" in caplog.text
    assert "'sdg' is not a choice of x" in caplog.text


def test_a_run_is_read_by_its_own_objective_and_never_counts(project):
    earlier = project.write(QUICK, search={"trials": 6}).inline(("name", "earlier"))
    run = project.write(QUICK, search={"trials": 1, "learn_from": ["runs/earlier"]}).inline()
    (trial,) = run.status()["trials"]
    assert trial["params"]["x"] >= earlier.best()["params"]["x"] - 0.1


@pytest.mark.slow
def test_a_related_past_is_followed_and_a_misleading_one_is_dropped(tmp_path):
    def distance(config):
        return abs(config["x"] - 0.8) + abs(config["y"] - 0.2)

    def distances(scale):
        rng = random.Random(0)
        configs = [{"x": rng.random(), "y": rng.random()} for _ in range(30)]
        rows = [f"{config['x']},{config['y']},{scale * distance(config)}" for config in configs]
        (tmp_path / "past.csv").write_text("\n".join(["x,y,score", *rows]))
        search = {"method": "auto", "trials": 24, "seed": 1, "learn_from": "past.csv"}
        result = simulate(tmp_path, lambda _, config, epoch: -distance(config), 1, search=search)
        return [distance(trial["config"]) for trial in result["trials"]]

    assert min(distances(-1000)[:3]) < 0.15
    misled = distances(1000)
    assert min(misled) < 0.1
    assert max(misled[:3]) > 1.2 > max(misled[-12:])  # the far corner is at 1.6


def test_a_crossed_config_takes_each_value_from_a_parent_or_draws_one_that_it_lacks(tmp_path):
    encoding = Encoding(load_search(search_file(tmp_path), open_task=False).configs.space)
    own = np.array([[0.1, 0.2]])
    rows = encoding.cross(own, np.array([[0.7, 0.8]]), 50, np.random.default_rng(0))
    assert set(map(tuple, rows)) == {(0.1, 0.2), (0.1, 0.8), (0.7, 0.2), (0.7, 0.8)}
    rows = encoding.cross(own, np.array([[0.7, np.nan]]), 50, np.random.default_rng(0))
    assert ((rows >= 0) & (rows <= 1)).all()
