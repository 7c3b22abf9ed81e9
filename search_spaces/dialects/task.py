"""Which of twelve closely related languages is a short string in?"""

import re
import zlib
from typing import Any

import torch
from catalogs import LANGUAGES, load_examples
from matplotlib.figure import Figure
from torch import nn
from torch.nn.functional import cross_entropy

import tuner

Encoded = tuple[torch.Tensor, int]


def token_ids(text: str, config: dict[str, Any]) -> torch.Tensor:
    """Tokens are hashed into the vocabulary, so there is no table to build or to save."""
    text = text.lower()
    if config["tokenizer"] == "word":
        tokens = re.findall(r"\w+", text)
    else:
        padded, sizes = f" {text} ", range(1, config["ngram"] + 1)
        tokens = [padded[start : start + size] for size in sizes for start in range(len(padded) - size + 1)]
    return torch.tensor([zlib.crc32(token.encode()) for token in tokens or [""]])


def collate(examples: list[Encoded]) -> tuple[torch.Tensor, ...]:
    ids, labels = zip(*examples, strict=True)
    offsets = torch.tensor([0, *map(len, ids[:-1])]).cumsum(0)
    return torch.cat(ids), offsets, torch.tensor(labels)


class Classifier(nn.Module):
    def __init__(self, vocab_size: int, hidden_size: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.EmbeddingBag(vocab_size, hidden_size, sparse=True)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.head = nn.Sequential(
            nn.LayerNorm(hidden_size), nn.Dropout(dropout), nn.Linear(hidden_size, len(LANGUAGES))
        )

    def forward(self, ids: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        return self.head(self.embedding(ids % self.embedding.num_embeddings, offsets))


def confusion_figure(truth: torch.Tensor, guess: torch.Tensor) -> Figure:
    count = len(LANGUAGES)
    counts = torch.bincount(truth * count + guess, minlength=count**2).reshape(count, count).cpu()
    figure = Figure(figsize=(5, 5))
    axes = figure.subplots()
    axes.imshow(counts, cmap="Blues")
    axes.set(xticks=range(count), yticks=range(count), xticklabels=LANGUAGES, yticklabels=LANGUAGES)
    axes.set(xlabel="predicted", ylabel="true")
    for row, column in counts.nonzero().tolist():
        colour = "white" if counts[row, column] > counts.max() / 2 else "black"
        axes.text(column, row, str(int(counts[row, column])), ha="center", va="center", color=colour, size=8)
    return figure


class Dialects(tuner.Task):
    def setup(self, config: dict[str, Any], trial: tuner.Trial) -> None:
        self.tokens = config["tokens"]
        self.model = trial.prepare(Classifier(self.tokens["vocab_size"], **config["model"]))
        self.sparse_optimizer = torch.optim.SparseAdam(self.model.embedding.parameters(), lr=config["embedding_lr"])
        self.dense_optimizer = torch.optim.AdamW(self.model.head.parameters(), lr=config["head_lr"])

        examples = trial.cached("examples", load_examples)
        encoded = trial.cached(
            (self.tokens["tokenizer"], self.tokens["ngram"]),
            lambda: [(token_ids(example.text, self.tokens), example.language) for example in examples],
        )
        # By message: the Danish of a sentence gives away too much about its Norwegian.
        train, valid = trial.split(encoded, valid=0.2, groups=[example.message for example in examples])
        self.train_data = trial.loader(train, batch_size=config["batch_size"], shuffle=True, collate_fn=collate)
        self.valid_data = trial.loader(valid, batch_size=512, collate_fn=collate)

    def loss(self, batch: tuple[torch.Tensor, ...]) -> dict[str, torch.Tensor]:
        ids, offsets, labels = batch
        logits = self.model(ids, offsets)
        return {"loss": cross_entropy(logits, labels), "accuracy": (logits.argmax(1) == labels).float().mean()}

    def evaluate(self, trial: tuner.Trial) -> dict[str, Any]:
        results = super().evaluate(trial)
        if trial.is_final:
            pairs = [torch.stack([labels, self.model(*text).argmax(1)], 1) for *text, labels in self.valid_data]
            results["confusion"] = confusion_figure(*trial.gather(torch.cat(pairs)).T)
        return results

    def classify(self, text: str) -> str:
        ids, offsets, _ = collate([(token_ids(text, self.tokens), 0)])
        return LANGUAGES[self.model(ids.to(self.trial.device), offsets.to(self.trial.device)).argmax()]
