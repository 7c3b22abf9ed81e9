"""Problems made from public records of real training. Each file is read as it was published, or gzipped."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingClassifier, HistGradientBoostingRegressor

from .problem import Config, Options, Problem, Range, Space


def task_name(file: Path) -> str:
    return file.name.partition(".")[0]


def inferred_distribution(column: pd.Series) -> Range | Options:
    """The configs were drawn evenly, so a median in the lowest quarter of the range means a log scale."""
    if column.nunique() <= 3:
        return Options(tuple(sorted(column.unique().tolist())))
    linear = Range("uniform", float(column.min()), float(column.max()))
    if linear.position_of(column.median()) < 0.25:
        return Range("loguniform", linear.low, linear.high)
    return linear


class Table:
    """Maps any config to the nearest recorded one. Each key counts by how much it affects `quality`."""

    def __init__(self, configs: pd.DataFrame, quality: np.ndarray) -> None:
        self.space = {key: inferred_distribution(configs[key]) for key in configs}
        self._positions = np.array([self._position(config) for config in configs.to_dict("records")])
        forest = ExtraTreesRegressor(n_estimators=50, min_samples_leaf=3, random_state=0)
        self._weights = forest.fit(self._positions, quality).feature_importances_

    def _position(self, config: Config) -> list[float]:
        return [distribution.position_of(config[key]) for key, distribution in self.space.items()]

    def nearest(self, config: Config) -> int:
        return int(np.argmin(np.square(self._positions - self._position(config)) @ self._weights))


class TaskSet:
    """A text classifier of TaskSet (Metz et al. 2020). Regret is 0 at the best recorded loss, and 1 untrained."""

    def __init__(self, file: Path) -> None:
        records = pd.read_json(file, precise_float=True)
        losses = np.array([record["loss"] for record in records["valid"]], dtype=float)
        self._untrained = float(np.nanmedian(losses[:, 0]))
        self._curves = np.where(np.isfinite(losses), losses, np.nan)[:, 1:]
        lowest = np.fmin.reduce(self._curves, axis=1, initial=self._untrained)
        self._best = float(lowest.min())
        configs = pd.DataFrame(list(records["hp"]))
        configs["one_minus_beta1"] = 1 - configs.pop("beta1")
        configs["one_minus_beta2"] = 1 - configs.pop("beta2")
        self._table = Table(configs, lowest)
        self.problem = Problem(task_name(file), "min", 50, 10, self._table.space, self.curve, self.regret)

    def curve(self, config: Config, seed: int) -> np.ndarray:
        return np.asarray(self._curves[self._table.nearest(config)])

    def regret(self, config: Config, score: float) -> float:
        return min(1.0, (score - self._best) / (self._untrained - self._best))


class ArlBench:
    """A reinforcement learning task of ARLBench (Becktepe et al. 2024), in which each config has several seeds.

    A winner is judged by its mean over all seeds. Regret is 0 for the best config, and 1 for the median one.
    """

    def __init__(self, file: Path) -> None:
        records = pd.read_csv(file).sort_values(["run_id", "seed", "budget"])
        shape = records["run_id"].nunique(), records["seed"].nunique(), -1
        self._curves = records["performance"].to_numpy().reshape(shape)
        self._means = np.nan_to_num(self._curves[:, :, -1], nan=np.nanmin(self._curves)).mean(axis=1)
        configs = records.groupby("run_id").first().filter(like="hp_config.")
        configs = configs.dropna(axis="columns")  # keys that only some configs have
        configs.columns = configs.columns.str.removeprefix("hp_config.")
        self._table = Table(configs, self._means)
        epochs = self._curves.shape[2]
        self.problem = Problem(task_name(file), "max", epochs, 30, self._table.space, self.curve, self.regret, "last")

    def curve(self, config: Config, seed: int) -> np.ndarray:
        return np.asarray(np.random.default_rng(seed).choice(self._curves[self._table.nearest(config)]))

    def regret(self, config: Config, score: float) -> float:
        best = self._means.max()
        return float((best - self._means[self._table.nearest(config)]) / (best - np.median(self._means)))


class GptPretraining:
    """Boosted trees fitted to the short GPT pretrainings of ferreirafabio/autoresearch-automl, crashes included.

    Regret is 0 at the best record and 1 at the authors' default, which is the first record and the base.
    """

    LOSS_FLOOR = 0.95  # the trees fit the log of the distance from here, which keeps the good configs apart
    SPACE: Space = {
        "DEPTH": Range("int", 4, 24),
        "ASPECT_RATIO": Range("int", 32, 128),
        "HEAD_DIM": Options((64, 128, 256)),
        "DEVICE_BATCH_SIZE": Options((32, 64, 128, 256)),
        "TOTAL_BATCH_SIZE": Options((2**16, 2**17, 2**18, 2**19, 2**20, 2**21)),
        "EMBEDDING_LR": Range("loguniform", 0.01, 2.0),
        "UNEMBEDDING_LR": Range("loguniform", 0.0005, 0.05),
        "MATRIX_LR": Range("loguniform", 0.005, 0.2),
        "SCALAR_LR": Range("loguniform", 0.05, 2.0),
        "WEIGHT_DECAY": Range("uniform", 0.0, 0.5),
        "WARMUP_RATIO": Range("uniform", 0.0, 0.3),
        "WARMDOWN_RATIO": Range("uniform", 0.1, 0.8),
        "FINAL_LR_FRAC": Range("uniform", 0.0, 0.2),
        "WINDOW_PATTERN": Options(("SSSL", "SSLL", "SLSL", "LLLL", "SSSS", "LSSL")),
    }

    def __init__(self, file: Path) -> None:
        records = pd.read_json(file, lines=True, precise_float=True)
        features = np.array([self._features(config) for config in records["config"]])
        succeeded = records["success"].to_numpy(dtype=bool)
        targets = np.log(records["val_bpb"][succeeded] - self.LOSS_FLOOR)
        self._success_model = HistGradientBoostingClassifier(max_iter=60, random_state=0).fit(features, succeeded)
        self._loss_model = HistGradientBoostingRegressor(max_iter=200, random_state=0).fit(features[succeeded], targets)
        base = records["config"][0]
        self._best = self.LOSS_FLOOR + math.exp(self._loss_model.predict(features[succeeded]).min())
        self._default = self.curve(base, 0)[0]
        self.problem = Problem(task_name(file), "min", 1, 40, self.SPACE, self.curve, self.regret, base=base)

    def _features(self, config: Config) -> list[float]:
        features = [config[key] for key in self.SPACE if key != "WINDOW_PATTERN"]
        model_size = config["ASPECT_RATIO"] * config["DEPTH"] ** 2
        return [*features, config["WINDOW_PATTERN"].count("L"), model_size, model_size * config["DEVICE_BATCH_SIZE"]]

    def curve(self, config: Config, seed: int) -> list[float]:
        features = np.array([self._features(config)])
        if not self._success_model.predict(features)[0]:
            return [math.nan]
        return [self.LOSS_FLOOR + math.exp(self._loss_model.predict(features)[0])]

    def regret(self, config: Config, score: float) -> float:
        return (score - self._best) / (self._default - self._best)
