import threading
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from tuner.training.cache import TrialCache


def make():
    return {
        "tensor": torch.ones(4),
        "array": np.ones((300, 300)).T,
        "rows": [{"tokens": [index]} for index in range(2000)],
        "frame": pd.DataFrame({"x": [1.0, 2.0], "name": ["a", "b"]}),
        "dataset": Subset(TensorDataset(torch.ones(4)), [0, 1]),
        "generator": np.random.default_rng(0),
        "stream": (number for number in range(9)),
        "others": [threading.Lock(), lambda: None, {"a", "b"}],
    }


def read(data):
    data["frame"].describe()
    data["frame"].loc[0, "name"]
    return data["tensor"] * 2, data["array"].sum(), data["dataset"][0], sorted(data["rows"], key=str)


def rename(data):
    data["frame"].loc[1, "name"] = "c"


CHANGES = {
    "a tensor": lambda data: data["tensor"].numpy().fill(0),
    "an array": lambda data: data["array"][-1:, -1:].fill(0),
    "a long list's order": lambda data: data["rows"].reverse(),
    "a row of a long list": lambda data: data["rows"][1500]["tokens"].append(0),
    "a column": lambda data: data["frame"].pop("x"),
    "a cell": rename,
    "a data set": lambda data: data["dataset"].dataset.tensors[0].mul_(2),
    "a generator": lambda data: data["generator"].random(),
    "a stream": lambda data: next(data["stream"]),
    "a set": lambda data: data["others"][2].add("c"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_cached_data_is_made_again_only_after_a_change(change):
    entries = {}

    def next_trial():
        return TrialCache(entries, SimpleNamespace(mark_cached=lambda value: None), nullcontext).get("key", make)

    first = next_trial()
    read(first)
    assert next_trial() is first
    CHANGES[change](first)
    assert next_trial() is not first
