"""Problems whose curves come from real training: small NumPy networks on four data sets."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
from sklearn import datasets

from .problem import Problem, Range

EPOCHS = 27
Data = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def standardised_split(x: np.ndarray, y: np.ndarray, train_size: int) -> Data:
    order = np.random.default_rng(0).permutation(len(x))
    x = ((x - x.mean(0)) / (x.std(0) + 0.1 * x.std(0).mean())).astype(np.float32)
    train, valid = order[:train_size], order[train_size : train_size + 1200]
    return x[train], y[train], x[valid], y[valid]


@cache
def digits() -> Data:
    x, y = datasets.load_digits(return_X_y=True)
    return standardised_split(x, y, train_size=500)


@cache
def noisy_digits() -> Data:
    """Three training labels in ten are wrong, so configs that learn fast go on to learn the noise."""
    x, y, valid_x, valid_y = digits()
    rng = np.random.default_rng(1)
    return x, np.where(rng.random(len(y)) < 0.3, rng.integers(10, size=len(y)), y), valid_x, valid_y


@cache
def friedman() -> Data:
    x, y = datasets.make_friedman1(1700, noise=0.5, random_state=0)
    return standardised_split(x, ((y - y.mean()) / y.std()).astype(np.float32), train_size=500)


@cache
def cancer() -> Data:
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return standardised_split(x / x.std(0), y, train_size=300)


@cache
def languages() -> Data:
    """Hashed character pairs of Django's translations, by Django's translators."""
    import gettext
    from importlib.resources import files

    rows, labels = [], []
    for label, code in enumerate(["da", "nb", "sv", "cs", "sk", "id", "pt", "gl"]):
        with (files("django") / "conf" / "locale" / code / "LC_MESSAGES" / "django.mo").open("rb") as stream:
            catalog = vars(gettext.GNUTranslations(stream))["_catalog"]
        for text in catalog.values():
            if 8 <= len(text) <= 200:
                pairs = [zlib.crc32(text[i : i + 2].lower().encode()) % 192 for i in range(len(text) - 1)]
                rows.append(np.sqrt(np.bincount(pairs, minlength=192) / len(pairs)))
                labels.append(label)
    return standardised_split(np.array(rows), np.array(labels), train_size=600)


def softmax(logits: np.ndarray) -> np.ndarray:
    shifted = np.exp(logits - logits.max(1, keepdims=True))
    return shifted / shifted.sum(1, keepdims=True)


def measure(metric: str, outputs: np.ndarray, y: np.ndarray) -> float:
    if not np.isfinite(outputs).all():
        return math.nan
    if metric == "accuracy":
        return float((outputs.argmax(1) == y).mean())
    if metric == "squared error":
        return float(((outputs[:, 0] - y).astype(float) ** 2).mean())
    return float(-np.log(softmax(outputs)[np.arange(len(y)), y] + 1e-12).mean())


def train(load: Callable[[], Data], metric: str, config: Mapping[str, Any], seed: int) -> Iterator[float]:
    """One hidden layer with dropout, under SGD or Adam, with an optional warm-up and cosine decay."""
    x, y, valid_x, valid_y = load()
    rng = np.random.default_rng(seed)
    targets = y[:, None] if metric == "squared error" else np.eye(y.max() + 1, dtype=np.float32)[y]
    inputs, width, outputs = x.shape[1], config["width"], targets.shape[1]
    ends = np.cumsum([inputs * width, width, width * outputs, outputs])
    weights, gradient, mean, square = np.zeros((4, ends[-1]), dtype=np.float32)
    w1, b1, w2, b2 = np.split(weights, ends[:-1])
    w1, w2 = w1.reshape(inputs, width), w2.reshape(width, outputs)
    w1[:], w2[:] = rng.normal(0, inputs**-0.5, w1.shape), rng.normal(0, 0.5 * width**-0.5, w2.shape)
    size, keep, step = config["batch_size"], 1 - config["dropout"], 0
    total = EPOCHS * math.ceil(len(x) / size)
    for _ in range(EPOCHS):
        order = rng.permutation(len(x))
        with np.errstate(all="ignore"):
            for start in range(0, len(x), size):
                step += 1
                batch = order[start : start + size]
                before = x[batch] @ w1 + b1
                mask = ((before > 0) & (rng.random(before.shape, dtype=np.float32) < keep)) / np.float32(keep)
                hidden = before * mask
                out = hidden @ w2 + b2
                error = ((out if metric == "squared error" else softmax(out)) - targets[batch]) / len(batch)
                back = error @ w2.T * mask
                parts = [(x[batch].T @ back).ravel(), back.sum(0), (hidden.T @ error).ravel(), error.sum(0)]
                np.concatenate(parts, out=gradient)
                rate = 1.0
                if "warmup" in config:
                    rate = min(1, step / (config["warmup"] * total)) * (1 + math.cos(math.pi * step / total)) / 2
                if config.get("branch") == "sgd":
                    mean[:] = config["momentum"] * mean + gradient + config["weight_decay"] * weights
                    weights -= rate * config["sgd_lr"] * mean
                else:
                    mean += 0.1 * (gradient - mean)
                    square += 0.01 * (gradient * gradient - square) + 1e-20
                    direction = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.99**step)) + 1e-8)
                    weights -= rate * config["lr"] * (direction + config["weight_decay"] * weights)
            score = measure(metric, np.maximum(valid_x @ w1 + b1, 0) @ w2 + b2, valid_y)
        yield score


NETWORK: dict[str, Range] = {
    "width": ("logint", 8, 128),
    "batch_size": ("logint", 24, 256),
    "dropout": ("uniform", 0.0, 0.8),
    "weight_decay": ("loguniform", 1e-4, 3.0),
}
ADAM: dict[str, Range] = {"lr": ("loguniform", 1e-4, 0.5)}
SGD: dict[str, Range] = {"sgd_lr": ("loguniform", 1e-3, 2.0), "momentum": ("uniform", 0.0, 0.98)}
WARMUP: dict[str, Range] = {"warmup": ("uniform", 0.02, 0.6)}
BRANCHES = {"adam": ADAM, "sgd": SGD}

PROBLEMS = [
    Problem("digits", "max", EPOCHS, NETWORK, partial(train, digits, "accuracy"), BRANCHES),
    Problem("noisy digits", "max", EPOCHS, NETWORK | ADAM | WARMUP, partial(train, noisy_digits, "accuracy")),
    Problem("friedman", "min", EPOCHS, NETWORK, partial(train, friedman, "squared error"), BRANCHES),
    Problem("cancer", "min", EPOCHS, NETWORK | ADAM, partial(train, cancer, "log loss")),
    Problem("languages", "max", EPOCHS, NETWORK | ADAM | WARMUP, partial(train, languages, "accuracy")),
]


def searches(seeds: int, first_seed: int = 0) -> list[tuple[Problem, int]]:
    return [(problem, seed) for seed in range(first_seed, first_seed + seeds) for problem in PROBLEMS]
