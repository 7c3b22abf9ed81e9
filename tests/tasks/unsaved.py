"""Tasks that keep state where no checkpoint finds it, and tasks that only look as if they did."""

import itertools
import threading
import time

import numpy as np
import torch
from noisy import Noisy
from notes import note

CALLS = 0


class Counted(Noisy):
    """Notes each setup."""

    def setup(self, config, trial):
        super().setup(config, trial)
        note("setups", trial=trial.number, is_loading=trial.is_loading)
        self.begin()

    def begin(self):
        pass

    def scale(self):
        return 1

    def loss(self, batch):
        return {"loss": super().loss(batch)["loss"] * (self.scale() if self.training else 1)}


class WarmUp(Counted):
    def begin(self):
        self.ramp = (2 - 0.5**step for step in itertools.count())

    def scale(self):
        return next(self.ramp)


class Closure(Counted):
    def begin(self):
        factor = np.ones(1)

        def decay():
            factor[0] *= 0.8
            return factor[0]

        self.scale = decay


class OpensOnce(Counted):
    def begin(self):
        self.is_open = False

    def scale(self):
        if not self.is_open:
            self.lock = threading.Lock()
            self.is_open = True
        with self.lock:
            return 1


class Vocabulary(Counted):
    def begin(self):
        self.vocabulary = {word: index for index, word in enumerate({"north", "south", "east", "west"})}

    def loss(self, batch):
        columns = [self.vocabulary[word] for word in ("north", "south", "east", "west")]
        return super().loss((batch[0][:, columns] * torch.arange(1, 5), batch[1]))


class Bookkeeping(Counted):
    """Keeps much, none of which changes training."""

    def begin(self):
        from sklearn.linear_model import Ridge

        self.started = time.time()
        self.history = []
        self.calls = 0
        self.linear_probe = Ridge()

    def start_epoch(self, trial):
        self.in_epoch = 0

    def scale(self):
        global CALLS
        CALLS += 1
        self.calls += 1
        self.in_epoch += 1
        self.history.append(time.time() - self.started)
        if self.calls % 1000 == 0:
            print(self.calls)
        return 1 + self.in_epoch / 10

    def evaluate(self, trial):
        x = self.valid_data.dataset.x
        self.linear_probe.fit(self.model[0](x).numpy(), x[:, 0].numpy())
        with (trial.folder / "evaluations.txt").open("a") as file:
            print(trial.steps, file=file)
        return {**super().evaluate(trial), "seconds": time.time() - self.started}


class RandomEvaluation(Counted):
    def evaluate(self, trial):
        return {"loss": super().evaluate(trial)["loss"] + np.random.default_rng().normal(0, 0.1) + torch.rand(()) / 10}


class Rounding(Counted):
    """Rounds differently each time, as atomic additions on a GPU do."""

    def begin(self):
        self.started = time.time()
        for parameter in self.model.parameters():
            parameter.register_hook(lambda gradient: gradient * (1 + np.random.default_rng().normal(0, 3e-7)))

    def evaluate(self, trial):
        return {"loss": super().evaluate(trial)["loss"], "seconds": time.time() - self.started}


class UnseededAugmentation(Counted):
    def loss(self, batch):
        noise = torch.tensor(np.random.default_rng().normal(0, 0.3 * self.training, batch[0].shape))
        return super().loss(((batch[0] + noise).float(), batch[1]))


class NoDataWhenLoading(Counted):
    def begin(self):
        if self.trial.is_loading:
            self.valid_data = None


class DiesInTheCheck(Counted):
    def begin(self):
        if self.trial.is_loading:
            raise SystemExit(7)
