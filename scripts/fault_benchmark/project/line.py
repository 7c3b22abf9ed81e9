"""The problem as a torch module with its data."""

import torch
from problem import TARGET, noise, note_step

EXAMPLES = [{"labels": torch.tensor(TARGET)} for _ in range(4)]
BATCH_SIZE = 2


class Weights(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(len(TARGET)))

    def forward(self, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        if self.training:
            note_step()
            labels = labels + self.noise()
        return {"loss": (self.weight - labels).square().mean()}

    def noise(self) -> torch.Tensor:
        return torch.tensor([noise() for _ in TARGET])
