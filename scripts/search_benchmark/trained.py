"""Problems whose curves come from real training: small NumPy networks on several data sets."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial

import numpy as np
from sklearn import datasets

from .problem import Config, Problem, Range, Space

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


@cache
def clusters() -> Data:
    x, y = datasets.make_classification(1800, 24, n_informative=8, n_classes=5, n_clusters_per_class=3, random_state=0)
    return standardised_split(x, y, train_size=600)


@cache
def spirals() -> Data:
    """Three interleaved arms in a plane, with a third input of pure noise."""
    rng = np.random.default_rng(0)
    arm = rng.integers(3, size=1700)
    radius = rng.uniform(0.1, 1, size=1700)
    angle = 2 * np.pi * (arm / 3 + 1.2 * radius) + rng.normal(0, 0.3, size=1700)
    x = np.column_stack([radius * np.cos(angle), radius * np.sin(angle), rng.random(1700)])
    return standardised_split(x, arm, train_size=500)


@cache
def diabetes() -> Data:
    x, y = datasets.load_diabetes(return_X_y=True)
    return standardised_split(x, ((y - y.mean()) / y.std()).astype(np.float32), train_size=220)


@cache
def shifted_digits() -> Data:
    """Each image is moved sideways by up to two pixels."""
    bunch = datasets.load_digits()
    shifts = np.random.default_rng(2).integers(-2, 3, size=len(bunch.images))
    x = np.array([np.roll(image, shift, axis=1).ravel() for image, shift in zip(bunch.images, shifts, strict=True)])
    return standardised_split(x, bunch.target, train_size=600)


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


def train(
    load: Callable[[], Data],
    metric: str,
    config: Config,
    seed: int,
    epochs: int = EPOCHS,
    schedule: Callable[[float], float] = lambda share: 1.0,
) -> Iterator[float]:
    """One hidden layer with dropout, under SGD or Adam.

    `schedule` gives the factor on the rate at a share of the length. A config's `warmup` replaces it with a warm-up
    and a cosine decay.
    """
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
    total = epochs * math.ceil(len(x) / size)
    for _ in range(epochs):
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
                rate = schedule(step / total)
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
    "width": Range("logint", 8, 128),
    "batch_size": Range("logint", 24, 256),
    "dropout": Range("uniform", 0.0, 0.8),
    "weight_decay": Range("loguniform", 1e-4, 3.0),
}
ADAM: dict[str, Range] = {"lr": Range("loguniform", 1e-4, 0.5)}
SGD: dict[str, Range] = {"sgd_lr": Range("loguniform", 1e-3, 2.0), "momentum": Range("uniform", 0.0, 0.98)}
WARMUP: dict[str, Range] = {"warmup": Range("uniform", 0.02, 0.6)}
BRANCHES = {"adam": ADAM, "sgd": SGD}


def problem(name: str, load: Callable[[], Data], metric: str, space: Space, branches: Mapping[str, Space]) -> Problem:
    """The loss is the score itself, signed so that lower is better. The suite scales it once all searches are done."""
    mode, sign = ("max", -1) if metric == "accuracy" else ("min", 1)
    curve = partial(train, load, metric)
    return Problem(name, mode, EPOCHS, 20, space, curve, lambda config, score: sign * score, branches=branches)


DEVELOPMENT = [
    problem("digits", digits, "accuracy", NETWORK, BRANCHES),
    problem("noisy digits", noisy_digits, "accuracy", NETWORK | ADAM | WARMUP, {}),
    problem("friedman", friedman, "squared error", NETWORK, BRANCHES),
    problem("cancer", cancer, "log loss", NETWORK | ADAM, {}),
    problem("languages", languages, "accuracy", NETWORK | ADAM | WARMUP, {}),
]
REPORTING = [
    problem("clusters", clusters, "accuracy", NETWORK, BRANCHES),
    problem("spirals", spirals, "log loss", NETWORK | ADAM | WARMUP, {}),
    problem("diabetes", diabetes, "squared error", NETWORK | ADAM, {}),
    problem("shifted digits", shifted_digits, "log loss", NETWORK | WARMUP, BRANCHES),
]
