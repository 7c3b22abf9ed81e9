"""A function that reports the curve that its config spells out, as an expression in the count of reports `n`."""

import math

import tuner


def train(config):
    names = {"nan": math.nan, "x": config["x"]}
    for n in range(1, eval(str(config["reports"]), names) + 1):
        tuner.report(eval(config["report"], names | {"n": n}))
    return eval(str(config["returns"]), names)
