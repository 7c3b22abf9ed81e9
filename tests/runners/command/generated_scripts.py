"""Makes up the output of training scripts, each with a known true curve among other values of the same name."""

import json
import random
from dataclasses import dataclass

NAMES = ["loss", "acc", "Accuracy", "Acc@1", "rmse", "F1"]
TRAINING = ["train", "Train", "training", "[train]", "TRAIN:", "train_inner |"]
VALIDATION = ["val", "Valid", "validation", "[eval]", "dev", "Validation:", "valid |"]
PREFIXES = ["", "", "INFO:root:", "2026-03-{day:02d} 10:{day:02d}:07,123 | INFO | ", "[{day}s] ", "\x1b[32m"]
EPOCHS = ["epoch {e} ", "Epoch [{e}/{n}] ", "Epoch: {e:03d} | ", "step {step}: ", "[{e}] ", ""]


@dataclass
class Script:
    metric: str
    output: list  # pairs of a stream and its text
    curve: list


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        choice = self.random.choice
        self.metric = choice(NAMES)
        self.train, self.valid = choice(TRAINING), choice(VALIDATION)
        self.prefix, self.epoch_form = choice(PREFIXES), choice(EPOCHS)
        self.separator = choice([": ", "=", " ", " = ", ":  "])
        self.epochs = self.random.randint(2, 6)
        self.stream = choice(["stdout", "stdout", "stderr"])
        self.values = iter(self.random.sample(range(1, 10_000), 2000))  # no two are alike
        self.output = []

    def maybe(self, chance=0.3):
        return self.random.random() < chance

    def value(self):
        return next(self.values) / 10_000

    def write(self, text, stream=None):
        self.output.append((stream or self.stream, text))

    def line(self, text, stream=None):
        self.write(self.prefix.format(day=len(self.output) % 28 + 1) + text + "\n", stream)

    def field(self, value=None):
        return f"{self.metric}{self.separator}{value or self.value():.4f}"

    def at(self, e):
        return self.epoch_form.format(e=e, n=self.epochs, step=e * 250)

    def bar(self, title, last):
        for done in range(4):
            running = f", {self.metric}={last if done == 3 else self.value():.4f}" if done else ""
            self.write(
                f"\r{title}{done * 33 + done // 3:3d}%|{'#' * done:3}| {done}/3 [00:01<00:02, 9.1it/s{running}]",
                "stderr",
            )
        self.write("\n", "stderr")


def _labelled_lines(w, e, true):
    w.line(f"{w.at(e)}{w.train} lr: 0.01, {w.field()}")
    w.line(f"{w.at(e)}{w.valid} lr: 0.01, {w.field(true)}{' *best*' * w.maybe()}")


def _one_line(w, e, true):
    w.line(f"{w.at(e)}{w.train} {w.field()} | {w.valid} {w.field(true)} | time 1.2s")


def _label_after(w, e, true):
    w.line(f"{w.at(e)}{w.field()} (train)")
    w.line(f"{w.at(e)}{w.field(true)} (val)")


def _headings(w, e, true):
    w.write("Training...\n")
    w.line(w.field())
    w.write("Evaluating...\n")
    w.line(w.field(true))


def _json_lines(w, e, true):
    w.line(json.dumps({"epoch": e, w.metric: w.value(), "split": "train"}))
    w.line(json.dumps({"epoch": e, w.metric: true, "split": "val"}))


def _columns(w, e, true):
    if e == 1 or w.epochs % 2:
        w.write(f"{'epoch':<8}{'split':<8}{w.metric:<12}time\n{'-' * 32}\n")
    w.write(f"{e:<8}{'train':<8}{w.value():<12.4f}00:01\n{e:<8}{'val':<8}{true:<12.4f}00:01\n")


def _rows(w, e, true):
    w.write(f"{'-' * 24}\n| train/ |  |\n|   {w.metric} | {w.value():.4f} |\n")
    w.write(
        f"| eval/ |  |\n|   {w.metric} | {true:.4f} |\n| time/ |  |\n|   total_timesteps | {e * 2048} |\n{'-' * 24}\n"
    )


def _grid(w, e, true):
    w.write(
        f"│ metric │ train │ valid │\n├────────┼───────┼───────┤\n│ {w.metric} │ {w.value():.4f} │ {true:.4f} │\n\n"
    )


def _bars(w, e, true):
    w.bar("Validation: ", true)


def _meters(w, e, true):
    for batch in range(3):
        w.line(f"Test: [{batch:3d}/2]  {w.metric}: {w.value():.4f} ({true if batch == 2 else w.value():.4f})")
    if w.epochs % 2:
        w.line(f" * {w.metric} {true:.4f}")


def _batches_then_mean(w, e, true):
    for batch in range(1, 4):
        w.line(f"{w.valid} batch {batch}/3 {w.field()}")
    w.line(f"{w.at(e)}{w.valid} {w.field(true)}")


def _ranks(w, e, true):
    for rank in w.random.sample(range(3), 3):
        w.line(f"[rank {rank}] {w.at(e)}{w.valid} {w.field(true if rank == 0 else None)}")


def _unlabelled(w, e, true):
    w.line(f"epoch {e} {w.field(true)}")


def _two_models(w, e, true):
    """No rule can know which of these is meant."""
    w.line(f"{w.at(e)}{w.valid} student {w.field(true)}")
    w.line(f"{w.at(e)}{w.valid} teacher {w.field()}")


def _folds(w):
    has_heading = w.maybe(0.5)
    for fold in range(3):
        if has_heading:
            w.write(f"==== Fold {fold} ====\n")
        for e in range(1, w.random.choice([1, w.epochs]) + 1):
            w.line(f"{'' if has_heading else f'fold {fold} '}{w.at(e)}{w.valid} {w.field()}")
    mean = w.value()
    w.line(f"{w.random.choice(['Mean', 'CV average', 'Overall validation'])} {w.field(mean)}")
    return [mean]


LAYOUTS = [
    *(_labelled_lines, _one_line, _label_after, _headings, _json_lines, _columns, _rows, _grid),
    *(_bars, _meters, _batches_then_mean, _ranks, _unlabelled),
]


def _epochs(w):
    layout = _two_models if w.maybe(0.02) else w.random.choice(LAYOUTS)
    has_steps, has_bar, has_best, has_other_ranks = w.maybe(), w.maybe(), w.maybe(), w.maybe(0.15)
    curve = []
    for e in range(1, w.epochs + 1):
        curve.append(w.value())
        for step in range(3 * has_steps):
            w.line(f"Epoch {e} [{step + 1}/3] {w.field()}, lr 0.001")
        if has_bar:
            w.bar(f"Epoch {e}: ", w.value())
        layout(w, e, curve[-1])
        if has_other_ranks:
            w.line(f"{w.at(e)}{w.valid} {w.field()}", "other ranks")
        if has_best and curve[-1] == min(curve):
            w.line(f"New best {w.field(curve[-1])}, saving to out/epoch={e}.ckpt")
    return curve


def generate(seed):
    """Returns the script of this seed."""
    w = _Writer(seed)
    banners = [
        f"No checkpoint found. Best {w.metric}: inf",
        f"Namespace(lr=0.1, {w.metric}={w.value()})",
        f"early_stopping:\n  {w.metric}: {w.value()}",
        f"Initial {w.field()}",
        f"Monitoring {w.metric}\nseed 3",
        "Starting training",
    ]
    for banner in w.random.sample(banners, w.random.randint(0, 3)):
        w.write(f"{banner}\n")
    curve = _folds(w) if w.maybe(0.1) else _epochs(w)
    if w.maybe():
        w.line(f"Final test {w.field()}")
    return Script(w.metric, w.output, curve)
