"""Trainings whose objective is missing from some evaluations. The only weight falls by 0.1 in each step, from 1."""

import json
import sys

import torch


def with_lightning(config):
    import lightning

    from tuner.lightning import TunerCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.tensor(1.0))

        def training_step(self, batch):
            return self.weight * 1

        def validation_step(self, batch):
            self.log("cheap", 1.0)
            if self.current_epoch in config["scored_epochs"]:
                self.log("weight", self.weight.detach())
                self.log("constant", 0.5)

        def on_train_epoch_end(self):
            self.log("weight_at_end", self.weight.detach())

        def test_step(self, batch):
            self.log("test_weight", self.weight.detach())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(max_epochs=4, callbacks=[TunerCallback()], **quiet, **config["trainer"])
    loader = torch.utils.data.DataLoader(torch.ones(2, 1))
    module = Module()
    trainer.fit(module, loader, loader)
    trainer.test(module, loader, verbose=False)
    trainer.test(module, loader, verbose=False)


def with_transformers(config):
    from transformers import Trainer, TrainingArguments

    from tuner.transformers import TunerCallback

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.tensor(1.0))

        def forward(self, labels):
            return {"loss": self.weight + labels.mean(), "logits": labels}

    def compute_metrics(_):
        if trainer.state.epoch in config["scored_epochs"]:
            return {"weight": trainer.model.weight.item()}
        return {}

    examples = [{"labels": 0.0}] * 2
    descent = {"learning_rate": 0.1, "optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0}
    arguments = TrainingArguments(
        "output", num_train_epochs=4, per_device_train_batch_size=1, use_cpu=True, **descent, **config["trainer"]
    )
    sets = {"a": examples, "b": examples}
    trainer = Trainer(Model(), arguments, train_dataset=examples, eval_dataset=sets, compute_metrics=compute_metrics)
    trainer.add_callback(TunerCallback(trainer))
    trainer.train()
    trainer.evaluate()
    trainer.evaluate()
    trainer.predict(examples)


if __name__ == "__main__":
    with_lightning({"scored_epochs": json.loads(sys.argv[1]), "trainer": {}})
