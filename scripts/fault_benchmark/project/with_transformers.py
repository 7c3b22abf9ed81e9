"""The problem under Transformers' `Trainer`."""

from typing import Any

from line import BATCH_SIZE, EXAMPLES, Weights
from problem import EPOCHS
from transformers import Trainer, TrainingArguments

from tuner.transformers import TunerCallback


def train(config: dict[str, Any]) -> None:
    arguments = TrainingArguments(
        "output",
        learning_rate=config["lr"],
        lr_scheduler_type="constant",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH_SIZE,
        eval_strategy="epoch",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = Trainer(Weights(), arguments, train_dataset=EXAMPLES, eval_dataset=EXAMPLES)
    trainer.add_callback(TunerCallback(trainer))
    trainer.train()
