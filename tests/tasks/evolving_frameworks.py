"""Functions under the callbacks. Each evaluation says which values its last step has really used."""

import torch
from torch import nn
from torch.utils.data import DataLoader

EXAMPLES = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in torch.eye(4)]
EPOCHS = 4


class Regression(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, config["width"]), nn.Linear(config["width"], 1))
        self.noise = config["noise"]
        self.steps = 0

    def forward(self, x, labels):
        if self.training:
            x = x + self.noise * torch.randn_like(x)
            self.noise *= 0.5
            self.steps += 1
        return {"loss": nn.functional.mse_loss(self.layers(x), labels)}

    def used(self, optimizer, config):
        """Undoes the decay of the noise, and that of a rate which falls in a line to zero."""
        group = optimizer.param_groups[0]
        share = 1 - (self.steps - 1) / (EPOCHS * len(EXAMPLES) / config["batch"])
        return {"lr": group["lr"] / share, "decay": group["weight_decay"], "noise": self.noise / 0.5**self.steps}


def with_lightning(config):
    """It validates within epochs too."""
    import lightning

    from tuner.lightning import TunerCallback

    class Line(lightning.LightningModule):
        def __init__(self, lr, decay):
            super().__init__()
            self.save_hyperparameters()
            self.model = Regression(config)

        def training_step(self, batch):
            loss = self.model(**batch)["loss"]
            self.used = self.model.used(self.trainer.optimizers[0], config)
            return loss

        def validation_step(self, batch):
            self.log_dict({"eval_loss": self.model(**batch)["loss"], **self.used}, batch_size=4)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr, weight_decay=self.hparams.decay)
            scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    trainer = lightning.Trainer(
        max_epochs=EPOCHS,
        val_check_interval=0.5,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[TunerCallback()],
    )
    loader = DataLoader(EXAMPLES, config["batch"], shuffle=True)
    trainer.fit(Line(config["lr"], config["decay"]), loader, DataLoader(EXAMPLES, 4))


def with_transformers(config):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from tuner.transformers import TunerCallback

    used = {}

    class NotesValues(TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, optimizer, **_):
            used.update(model.used(optimizer, config))

        def on_evaluate(self, args, state, control, metrics, **_):
            metrics.update(used)

    arguments = TrainingArguments(
        "output",
        learning_rate=config["lr"],
        weight_decay=config["decay"],
        per_device_train_batch_size=config["batch"],
        num_train_epochs=EPOCHS,
        eval_strategy="epoch",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = Trainer(Regression(config), arguments, None, EXAMPLES, EXAMPLES, callbacks=[NotesValues()])
    trainer.add_callback(TunerCallback(trainer))
    trainer.train()
