"""The two trainings of the benchmark. They use NumPy alone, so that importing a framework is no part of the times."""

from __future__ import annotations

import pickle
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Config = dict[str, Any]

REPORTS = 20  # in a whole training


class Network:
    """A multilayer perceptron with ReLUs, whose parameters and gradients each lie in one array."""

    def __init__(self, sizes: list[int], rng: np.random.Generator) -> None:
        self.sizes = sizes
        self.parameters = np.zeros(sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes)), np.float32)
        layers = self._layers(self.parameters)
        for weights, _ in layers:
            weights[:] = rng.normal(0, (2 / len(weights)) ** 0.5, weights.shape)
        layers[-1][0][:] *= 0.1

    def _layers(self, flat: Array) -> list[tuple[Array, Array]]:
        layers = []
        for inputs, outputs in pairwise(self.sizes):
            size = inputs * outputs
            layers.append((flat[:size].reshape(inputs, outputs), flat[size : size + outputs]))
            flat = flat[size + outputs :]
        return layers

    def forward(self, inputs: Array) -> list[Array]:
        """Returns the inputs and each layer's outputs."""
        activations = [inputs]
        *hidden, (last_weights, last_bias) = self._layers(self.parameters)
        for weights, bias in hidden:
            activations.append(np.maximum(activations[-1] @ weights + bias, 0))
        return [*activations, activations[-1] @ last_weights + last_bias]

    def backward(self, activations: list[Array], error: Array) -> Array:
        """Returns the gradient of the parameters, given that of the outputs."""
        gradient = np.empty_like(self.parameters)
        layers = zip(self._layers(self.parameters), self._layers(gradient), activations, strict=False)
        for (weights, _), (of_weights, of_bias), inputs in reversed(list(layers)):
            of_weights[:] = inputs.T @ error
            of_bias[:] = error.sum(0)
            error = (error @ weights.T) * (inputs > 0)
        return gradient


def _log_softmax(logits: Array) -> Array:
    shifted: Array = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


class Digits:
    """Classifies scikit-learn's digits by SGD with momentum, weight decay and noise on the pixels."""

    PASSES = 4  # over the training set, for each report
    BATCH = 20

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.network = Network([64, 96, 96, 10], self.rng)
        self.velocity = np.zeros_like(self.network.parameters)

    def train(self, config: Config) -> dict[str, float]:
        with np.load(config["data"]) as data:
            images, labels = data["images"], data["labels"]
        for _ in range(self.PASSES):
            noisy = images[:800] + config["noise"] * self.rng.standard_normal((800, 64), np.float32)
            for batch in self.rng.permutation(800).reshape(-1, self.BATCH):
                activations = self.network.forward(noisy[batch])
                error = np.exp(_log_softmax(activations[-1]))
                error[np.arange(self.BATCH), labels[batch]] -= 1
                self.velocity *= 0.9
                self.velocity += self.network.backward(activations, error / self.BATCH)
                self.network.parameters *= 1 - config["lr"] * config["decay"]
                self.network.parameters -= config["lr"] * self.velocity
        losses = -_log_softmax(self.network.forward(images)[-1])[np.arange(len(labels)), labels]
        return {"validation": float(losses[800:1300].mean()), "test": float(losses[1300:].mean())}


class Adam:
    """Adam (Kingma and Ba 2015), for one array of parameters."""

    def __init__(self, size: int) -> None:
        self.mean = np.zeros(size, np.float32)
        self.square = np.zeros(size, np.float32)
        self.steps = 0

    def update(self, gradient: Array, rate: float) -> Array:
        """Returns what to subtract from the parameters."""
        self.steps += 1
        self.mean += 0.1 * (gradient - self.mean)
        self.square += 0.001 * (gradient**2 - self.square)
        corrected = rate * (1 - 0.999**self.steps) ** 0.5 / (1 - 0.9**self.steps)
        return corrected * self.mean / (np.sqrt(self.square) + 1e-8)


def _observe(state: Array) -> Array:
    angle, speed = state
    return np.stack([np.cos(angle), np.sin(angle), speed / 4], 1, dtype=np.float32)


def _swing(state: Array, action: Array) -> tuple[Array, Array]:
    """Returns the next state and the reward of many pendulums, by the equations of Gymnasium's Pendulum-v1."""
    angle, speed = state
    torque = np.minimum(np.maximum(action, -2), 2)
    cost = ((angle + np.pi) % (2 * np.pi) - np.pi) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
    speed = np.minimum(np.maximum(speed + (15 * np.sin(angle) + 3 * torque) * 0.05, -8), 8)
    return np.array([angle + speed * 0.05, speed]), -cost


def _starts(rng: np.random.Generator, count: int) -> Array:
    return np.array([rng.uniform(-np.pi, np.pi, count), rng.uniform(-1, 1, count)])


class Pendulum:
    """Swings a pendulum up by PPO (Schulman et al. 2017). A score is the mean cost of 64 episodes without noise."""

    PENDULUMS = 32
    STEPS = 50  # of each, in a rollout
    ROLLOUTS = 2  # for each report
    EPISODE = 200
    PASSES = 4
    BATCH = 200

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.actor = Network([3, 32, 32, 1], self.rng)
        self.critic = Network([3, 32, 32, 1], self.rng)
        self.optimizers = [Adam(network.parameters.size) for network in (self.actor, self.critic)]
        self.state = _starts(self.rng, self.PENDULUMS)

    def train(self, config: Config) -> dict[str, float]:
        for _ in range(self.ROLLOUTS):
            self._learn(config, *self._roll_out(config))
        state = _starts(np.random.default_rng(0), 128)
        costs = np.zeros(128)
        for _ in range(self.EPISODE):
            state, reward = _swing(state, self.actor.forward(_observe(state))[-1][:, 0])
            costs -= reward
        return {"validation": float(costs[:64].mean()), "test": float(costs[64:].mean())}

    def _roll_out(self, config: Config) -> tuple[Array, ...]:
        """Returns the observations, the actions' means, the actions, the advantages and the returns."""
        starts_anew = self.rng.random(self.PENDULUMS) < self.STEPS / self.EPISODE
        self.state = np.where(starts_anew, _starts(self.rng, self.PENDULUMS), self.state)
        steps = []
        for noise in config["exploration"] * self.rng.standard_normal((self.STEPS, self.PENDULUMS), np.float32):
            observation = _observe(self.state)
            mean = self.actor.forward(observation)[-1][:, 0]
            self.state, reward = _swing(self.state, mean + noise)
            steps.append((observation, mean, mean + noise, reward))
        observations, means, actions, rewards = map(np.array, zip(*steps, strict=True))
        values = self.critic.forward(np.concatenate([observations, _observe(self.state)[None]]))[-1][..., 0]
        discount = max(0.0, 1 - 1 / config["horizon"])
        advantages = ((1 - discount) * rewards + discount * values[1:] - values[:-1]).astype(np.float32)
        for step in reversed(range(self.STEPS - 1)):  # generalised advantage estimation
            advantages[step] += 0.9 * discount * advantages[step + 1]
        returns = advantages + values[:-1]
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        return observations.reshape(-1, 3), *(array.reshape(-1, 1) for array in (means, actions, advantages, returns))

    def _learn(self, config: Config, *rollout: Array) -> None:
        variance = config["exploration"] ** 2
        for _ in range(self.PASSES):
            for batch in self.rng.permutation(len(rollout[0])).reshape(-1, self.BATCH):
                observations, old_means, actions, advantages, returns = (array[batch] for array in rollout)
                acted = self.actor.forward(observations)
                judged = self.critic.forward(observations)
                log_ratio = ((actions - old_means) ** 2 - (actions - acted[-1]) ** 2) / (2 * variance)
                ratio = np.exp(np.minimum(log_ratio, 10))
                is_unclipped = np.sign(advantages) * (ratio - 1) < config["clip"]
                errors = (is_unclipped * advantages * ratio * (acted[-1] - actions) / variance, judged[-1] - returns)
                parts = zip((self.actor, self.critic), self.optimizers, (acted, judged), errors, strict=True)
                for network, optimizer, activations, error in parts:
                    gradient = network.backward(activations, error / self.BATCH)
                    network.parameters -= optimizer.update(gradient, config["lr"])


LEARNERS: dict[str, type[Digits | Pendulum]] = {"digits": Digits, "pendulum": Pendulum}


def save(learner: Digits | Pendulum, reports: int, file: Path) -> None:
    file.write_bytes(pickle.dumps((learner, reports)))


def load(file: Path) -> tuple[Digits | Pendulum, int]:
    saved: tuple[Digits | Pendulum, int] = pickle.loads(file.read_bytes())
    return saved
