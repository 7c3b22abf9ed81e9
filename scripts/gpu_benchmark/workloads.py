"""Four models in plain PyTorch, from one that leaves a card idle to one that fills it. Their data is made up."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.utils.data import TensorDataset

CLASSES = 10
HEAD_WIDTH = 64


def perceptron(dropout: float) -> nn.Module:
    model = nn.Sequential()
    for width, next_width in itertools.pairwise([64, 256, 256, 256]):
        model.extend([nn.Linear(width, next_width), nn.ReLU(), nn.Dropout(dropout)])
    return model.append(nn.Linear(256, CLASSES))


class Shortcut(nn.Sequential):
    """Adds its input to its layers' output."""

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + super().forward(inputs)


def residual_network(dropout: float) -> nn.Module:
    """Returns three stages of three residual blocks, with 32, 64 and 128 channels."""

    def unit(channels: int, next_channels: int, stride: int = 1) -> list[nn.Module]:
        convolution = nn.Conv2d(channels, next_channels, kernel_size=3, stride=stride, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(next_channels), nn.ReLU()]

    model = nn.Sequential()
    for stage, (before, channels) in enumerate(itertools.pairwise([3, 32, 64, 128])):
        model.extend(unit(before, channels, stride=2 if stage else 1))
        for _ in range(3):
            model.append(Shortcut(*unit(channels, channels), *unit(channels, channels)))
    return model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(128, CLASSES)])


class CausalAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(width, 3 * width)

    def forward(self, states: Tensor) -> Tensor:
        rows, length, width = states.shape
        heads = self.projection(states).view(rows, length, -1, HEAD_WIDTH).transpose(1, 2)
        queries, keys, values = heads.chunk(3, dim=1)
        attended = scaled_dot_product_attention(queries, keys, values, is_causal=True)
        return attended.transpose(1, 2).reshape(rows, length, width)


class LearnedPositions(nn.Module):
    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.offsets = nn.Parameter(torch.empty(length, width).normal_(std=0.02))

    def forward(self, states: Tensor) -> Tensor:
        return states + self.offsets


def language_model(dropout: float, *, vocabulary: int, length: int, width: int, depth: int) -> nn.Module:
    model = nn.Sequential(nn.Embedding(vocabulary, width), LearnedPositions(length, width))
    for _ in range(depth):
        model.append(Shortcut(nn.LayerNorm(width), CausalAttention(width), nn.Linear(width, width)))
        feed_forward = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        model.append(Shortcut(nn.LayerNorm(width), *feed_forward, nn.Dropout(dropout)))
    return model.extend([nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)])


def noisy_prototypes(count: int, generator: torch.Generator, *, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Returns examples that are their class's prototype under much stronger noise."""
    prototypes = torch.randn(CLASSES, *shape, generator=generator)
    labels = torch.randint(CLASSES, (count,), generator=generator)
    return torch.randn(count, *shape, generator=generator).add_(prototypes[labels], alpha=0.3), labels


def random_walks(count: int, generator: torch.Generator, *, length: int) -> tuple[Tensor, Tensor]:
    """Returns rows of tokens in which each is a little above the one before, and the same rows shifted by one."""
    tokens = torch.randint(1, 9, (count, length + 1), generator=generator).cumsum(1) % 256
    return tokens[:, :-1].clone(), tokens[:, 1:].clone()


@dataclass(frozen=True)
class Workload:
    model: Callable[[float], nn.Module]  # takes the dropout
    examples: Callable[[int, torch.Generator], tuple[Tensor, Tensor]]
    batch_size: int
    batches: int  # in an epoch
    precision: str

    def datasets(self) -> tuple[TensorDataset, TensorDataset]:
        """Returns the training data, and a tenth as much for validation."""
        sizes = [self.batches * self.batch_size, self.batches * self.batch_size // 10]
        inputs, labels = self.examples(sum(sizes), torch.Generator().manual_seed(0))
        train, valid = map(TensorDataset, inputs.split(sizes), labels.split(sizes))
        return train, valid


WORKLOADS = {
    "tabular": Workload(perceptron, partial(noisy_prototypes, shape=(64,)), 256, 200, "fp32"),
    "images": Workload(residual_network, partial(noisy_prototypes, shape=(3, 32, 32)), 128, 100, "bf16"),
    "text": Workload(
        partial(language_model, vocabulary=256, length=128, width=256, depth=4),
        partial(random_walks, length=128),
        batch_size=32,
        batches=100,
        precision="bf16",
    ),
    "gpt2": Workload(
        partial(language_model, vocabulary=50304, length=1024, width=768, depth=12),
        partial(random_walks, length=1024),
        batch_size=8,
        batches=20,
        precision="bf16",
    ),
}
FULL_SIZE = list(WORKLOADS)
TINY = "-tiny"  # after a workload's name: a version that a CPU trains in a moment, for a rehearsal
WORKLOADS |= {name + TINY: replace(WORKLOADS[name], batch_size=2, batches=5) for name in FULL_SIZE}
WORKLOADS["gpt2" + TINY] = replace(
    WORKLOADS["text" + TINY], model=partial(language_model, vocabulary=512, length=128, width=64, depth=1)
)


def loss_of(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    logits = model(inputs)
    return cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1))
