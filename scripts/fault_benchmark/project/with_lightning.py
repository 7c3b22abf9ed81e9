"""The problem under Lightning."""

from typing import Any

import lightning
import torch
from line import BATCH_SIZE, EXAMPLES, Weights
from problem import EPOCHS

from tuner.lightning import TunerCallback


class Line(lightning.LightningModule):
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.lr = lr
        self.model = Weights()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**batch)["loss"]

    def validation_step(self, batch: dict[str, torch.Tensor]) -> None:
        self.log("val_loss", self.model(**batch)["loss"], batch_size=BATCH_SIZE)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.lr)


def train(config: dict[str, Any]) -> None:
    trainer = lightning.Trainer(
        max_epochs=EPOCHS,
        accelerator="cpu",
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[TunerCallback()],
    )
    loader = torch.utils.data.DataLoader(EXAMPLES, BATCH_SIZE)
    trainer.fit(Line(config["lr"]), loader, loader)
