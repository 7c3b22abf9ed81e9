"""A Wasserstein GAN with a gradient penalty (Gulrajani et al. 2017), on scikit-learn's digits."""

from typing import Any

import torch
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier
from torch import nn
from torch.utils.data import TensorDataset

import tuner

SAMPLES = 1000


def digits() -> TensorDataset:
    pixels, labels = load_digits(return_X_y=True)
    return TensorDataset(torch.tensor(pixels / 16).float(), torch.tensor(labels))


def mlp(inputs: int, width: int, outputs: int) -> list[nn.Module]:
    hidden = [nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)]
    return [*hidden, nn.Linear(width, outputs)]


class FrechetDistance:
    """Between real and generated digits, in the hidden layer of a classifier that no trial can influence."""

    def __init__(self, data: TensorDataset) -> None:
        pixels, labels = data.tensors
        judge = MLPClassifier((32,), learning_rate_init=0.01, random_state=0).fit(pixels.numpy(), labels.numpy())
        self.weight, self.bias = torch.tensor(judge.coefs_[0]), torch.tensor(judge.intercepts_[0])
        self.mean, self.covariance = self.moments(pixels)

    def moments(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        features = (pixels.cpu() @ self.weight + self.bias).relu().double()
        return features.mean(0), features.T.cov()

    def __call__(self, pixels: torch.Tensor) -> float:
        if not pixels.isfinite().all():
            return float("nan")
        mean, covariance = self.moments(pixels)
        overlap = torch.linalg.eigvals(covariance @ self.covariance).real.clamp(min=0).sqrt().sum()
        return float((mean - self.mean).square().sum() + covariance.trace() + self.covariance.trace() - 2 * overlap)


class WGAN(tuner.Task):
    def setup(self, config: dict[str, Any], trial: tuner.Trial) -> None:
        self.config, self.device = config, trial.device
        self.generator = trial.prepare(nn.Sequential(*mlp(config["noise"], config["width"], 64), nn.Sigmoid()))
        self.critic = trial.prepare(nn.Sequential(*mlp(64, config["width"], 1)))
        self.generator_optimizers = trial.optimizers(self.generator, config["generator"])
        self.critic_optimizers = trial.optimizers(self.critic, config["critic"])
        data = trial.cached("digits", digits)
        self.distance = trial.cached("distance", lambda: FrechetDistance(data))
        self.train_data = trial.loader(data, batch_size=config["batch_size"], shuffle=True, drop_last=True)

    def sample(self, count: int) -> torch.Tensor:
        return self.generator(torch.randn(count, self.config["noise"], device=self.device))

    def critic_loss(self, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        real = batch[0]
        with torch.no_grad():
            fake = self.sample(len(real))
        between = torch.lerp(real, fake, torch.rand(len(real), 1, device=self.device)).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        gap = self.critic(real).mean() - self.critic(fake).mean()
        return {"loss": self.config["penalty"] * penalty - gap, "wasserstein": gap, "penalty": penalty}

    def generator_loss(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return -self.critic(self.sample(len(batch[0]))).mean()

    def train_step(self, trial: tuner.Trial) -> None:
        for _ in range(self.config["critic_updates"]):
            batches = trial.next_batches()
            trial.update(self.critic_loss, self.critic_optimizers, batches=batches)
        trial.update(self.generator_loss, self.generator_optimizers, batches=batches)

    def evaluate(self, trial: tuner.Trial) -> dict[str, Any]:
        samples = self.sample(SAMPLES)
        results: dict[str, Any] = {"frechet": self.distance(samples)}
        if trial.every("500 steps"):
            results["samples"] = tuner.Image(samples[:64].reshape(-1, 1, 8, 8))
        return results
