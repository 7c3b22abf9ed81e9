"""Optuna objectives, which know nothing of tuner."""

import json
import os
import pickle
import signal
import time
from pathlib import Path

import optuna

HERE = Path(__file__).parent


def branching(trial):
    assert isinstance(trial, optuna.Trial)
    widths = [
        trial.suggest_int(f"width_{layer}", 4, 64, log=True) for layer in range(trial.suggest_int("layers", 1, 3))
    ]
    score = sum(widths) / 1000 + trial.suggest_float("fixed", 0.5, 0.5)
    if trial.suggest_categorical("optimizer", ["sgd", "adam", None]) == "sgd":
        score += trial.suggest_float("momentum", 0, 0.9, step=0.1) / 10
    score -= (trial.suggest_float("x", 0, 1) - 0.3) ** 2
    trial.set_user_attr("number", trial.number)
    trial.set_user_attr("widths", widths)
    for step in range(0, 6, 2):
        trial.report(score - 1 / (step + 1), step)
        if trial.should_prune():
            raise optuna.TrialPruned(f"behind at step {step}")
    return score


def two_values(trial):
    x = trial.suggest_float("x", 0, 1)
    trial.set_constraint("small", x - 0.35)
    return x, (1 - x) ** 2 + trial.suggest_categorical("kind", [abs, round])(0)


class Net:
    def __init__(self, width):
        self.width = width


def alike(trial):
    """Its choices look alike by name, or are equal."""
    sign = trial.suggest_categorical("sign", [lambda x: x, lambda x: -x])
    net = trial.suggest_categorical("net", [Net(1), Net(10)])
    return sign(net.width) * len(repr(trial.suggest_categorical("flag", [0, False])))


def containers(trial):
    widths = trial.suggest_categorical("widths", [(10,), (10, 10)])
    weights = trial.suggest_categorical("weights", [{0: 1}, {0: 5}])
    return sum(widths + (weights[0],)) + trial.suggest_float("x", 0, 1)  # noqa: RUF005


def penalized(trial):
    x = trial.suggest_float("x", 0, 1)
    for step in range(2):
        trial.report(float("inf") if 0.5 < x < 0.7 else x, step)
        if trial.should_prune() and x < 0.7:
            raise optuna.TrialPruned
    return float("inf") if x > 0.7 else x


def looks_around(trial):
    x = trial.suggest_float("x", 0, 1)
    study = trial.study
    study.set_user_attr("calls", study.user_attrs.get("calls", 0) + 1)
    trial.set_user_attr("seen", [len(study.trials), study.best_value if trial.number else None, study.direction.name])
    if trial.number == 2:
        study.stop()
    return x


def misbehaves(trial):
    x = trial.suggest_float("x", 0, 1)
    match trial.number:
        case 1:
            trial.study.enqueue_trial({"x": 0.1})
        case 2:
            pickle.loads(pickle.dumps(trial)).suggest_float("y", 0, 1)
        case 3:
            return None
        case 4:
            trial.report(float("nan"), 0)
        case 5:
            trial.report(99, 0)
            raise optuna.TrialPruned
    return x + trial.suggest_categorical("choice", [0, 1] if trial.number == 6 else [0])


def suggests_late(trial):
    trial.report(0, 0)
    return trial.suggest_float("afterthought", 0, 1)


def finite(trial):
    return trial.suggest_int("a", 0, 1) and trial.suggest_int("b", 1, 3)


def with_equal_choices(trial):
    flag = trial.suggest_categorical("flag", [0, False, 0])
    return len(repr(flag)) + (sum(trial.suggest_categorical("widths", [[10], [10, 10]])) if flag is False else 0)


def dies_once(trial):
    """The first trial kills its worker between two suggestions."""
    x = trial.suggest_float("x", 0, 1)
    with (HERE / ".calls").open("a") as file:
        print(json.dumps([trial.number, x]), file=file)
    if trial.number == 0 and not (HERE / ".died").exists():
        (HERE / ".died").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    trial.report(x, 0)
    trial.should_prune()
    return x + trial.suggest_int("y", 1, 3)


def outlasts_the_sampler(config):
    import tuner

    while config["x"] == 0.5 and not (HERE / ".thinking").exists():
        time.sleep(0.05)
    for _ in range(5):
        tuner.report({"score": config["x"]})
    (HERE / f".ended{config['x']}").touch()


def boosted(trial):
    import numpy as np
    import xgboost
    from optuna_integration import XGBoostPruningCallback

    features = np.random.default_rng(0).random((200, 3))
    data = xgboost.DMatrix(features, features[:, 0])
    params = {"nthread": 1, "learning_rate": trial.suggest_float("lr", 0.001, 1)}
    callbacks = [XGBoostPruningCallback(trial, "training-rmse")]
    scores = {}
    evals = [(data, "training")]
    xgboost.train(params, data, 4, evals=evals, evals_result=scores, callbacks=callbacks, verbose_eval=False)
    return scores["training"]["rmse"][-1]
