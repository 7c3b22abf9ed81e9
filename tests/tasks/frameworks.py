"""Functions that train with Lightning and with Transformers, with shuffling, dropout and state of every kind.

Each notes its steps, and at its end the model that it is left with.
"""

import importlib
import os
import random
import tempfile

import torch
from functions import note
from torch import nn
from torch.utils.data import DataLoader, Dataset

X = torch.linspace(-1, 1, 24).reshape(12, 2)
Y = X.sum(1, keepdim=True)


class Examples(Dataset):
    def __init__(self, *, is_random=False, factor=1):
        self.is_random = is_random
        self.factor = factor

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        noise = random.random() / 10 if self.is_random else 0
        return {"x": X[index] + noise, "labels": Y[index] * self.factor}


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 1)
        self.dropout = nn.Dropout(0.2)
        nn.init.zeros_(self.layer.weight)
        nn.init.zeros_(self.layer.bias)
        self.updates = 0
        self.average = torch.zeros(())

    def forward(self, x, labels):
        if self.training:
            note("steps", 0)
            self.updates += 1
            self.average = 0.9 * self.average + x.mean() / 100
        target = labels + self.updates / 1000 + self.average
        return {"loss": nn.functional.mse_loss(self.layer(self.dropout(x)), target)}


def held_out(config):
    """With `overfits`, the score is best early on."""
    return Examples(factor=0.1 if config.get("overfits") else 1)


def log(config, **values):
    """Gives a row to the module that `logs` names, if any."""
    if config.get("logs"):
        importlib.import_module(config["logs"]).log(values)


def with_lightning(config):
    import lightning
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

    from tuner.lightning import TunerCallback

    class Line(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Regression()

        def on_train_start(self):
            log(config, started=1)

        def on_train_epoch_start(self):
            log(config, pass_=self.current_epoch)

        def training_step(self, batch):
            log(config, update=self.global_step)
            loss = self.model(**batch)["loss"]
            if not config["validates"]:
                self.log("score", -loss, on_step=False, on_epoch=True)
            return loss

        def validation_step(self, batch):
            self.log("score", -self.model(**batch)["loss"])

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
            # In this mode every epoch counts as a bad one, so a scheduler step that a resume loses shows.
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", factor=0.7, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "score"}}

    log(config, size=2)
    module = Line()
    loader = DataLoader(Examples(is_random=True), 3, shuffle=True, **config.get("loader", {}))
    valid = DataLoader(held_out(config), 12) if config["validates"] else None
    for _ in range(config.get("trainings", 1)):
        if config.get("folds"):
            module = Line()
        with tempfile.TemporaryDirectory() as folder:
            callbacks = [TunerCallback()]
            if config.get("overfits"):
                callbacks += [
                    ModelCheckpoint(folder, monitor="score", mode="max"),
                    EarlyStopping("score", 0, 2, mode="max"),
                ]
            trainer = lightning.Trainer(
                logger=False,
                enable_checkpointing=bool(config.get("overfits")),
                enable_progress_bar=False,
                enable_model_summary=False,
                callbacks=callbacks,
                **{"max_epochs": 4} | config["trainer"],
            )
            trainer.fit(module, loader, valid)
            if valid:
                trainer.validate(module, valid, ckpt_path="best" if config.get("overfits") else None, verbose=False)
    note("models", module.model.layer.weight.tolist())


def with_transformers(config):
    from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

    from tuner.transformers import TunerCallback

    class SavesANote(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            log(config, started=1)

        def on_step_end(self, args, state, control, **_):
            log(config, update=state.global_step - 1)

        def on_save(self, args, state, control, **_):
            with open(os.path.join(args.output_dir, f"checkpoint-{state.global_step}", "note.txt"), "w") as file:
                file.write(str(state.global_step))

    log(config, size=2)
    model = Regression()
    for _ in range(config.get("trainings", 1)):
        if config.get("folds"):
            model = Regression()
        options = {"num_train_epochs": 4, "per_device_train_batch_size": 3} | config["trainer"]
        arguments = TrainingArguments("output", learning_rate=0.05, disable_tqdm=True, use_cpu=True, **options)
        examples = Examples(is_random=config.get("is_random"))
        trainer = Trainer(model, arguments, train_dataset=examples, eval_dataset=held_out(config))
        trainer.add_callback(TunerCallback(trainer))
        trainer.add_callback(SavesANote())
        if config.get("overfits"):
            trainer.add_callback(EarlyStoppingCallback(2))
        trainer.train()
        if not config.get("scores_itself"):
            trainer.evaluate()
    note("models", model.layer.weight.tolist())
    return model.layer.weight.sum().item() if config.get("scores_itself") else None
