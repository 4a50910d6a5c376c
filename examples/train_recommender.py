"""Trains a small DLRM to predict whether a user rates a film 4 or more.

The same model is trained twice from the same weights: on opsmith, and on plain PyTorch. Its tables
are then quantized, saved, opened again and served.
Needs `pip install opsmith[examples]`.
"""

import copy
import itertools
import math
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from rich.progress import track
from torch import Tensor, nn

import movielens
import opsmith

WIDTH = 32
BATCH_SIZE = 512
REQUEST_SIZE = 32
EMBEDDING_RATE = 0.05
EPS = 1e-6


@dataclass
class Batch:
    """Bags of user, film and genres, feature by feature."""

    indices: Tensor
    offsets: Tensor
    labels: Tensor

    def __post_init__(self) -> None:
        # The same bags one feature at a time, as nn.EmbeddingBag takes them.
        starts = self.offsets[:-1].view(-1, len(self.labels))
        ids = self.indices.tensor_split(starts[1:, 0])
        self.by_feature = list(zip(ids, starts - starts[:, :1], strict=True))


class Ratings:
    def __init__(self, frame: pd.DataFrame) -> None:
        users, films, genre_lists = (pd.factorize(frame[c]) for c in ("user", "film", "genres"))
        self.users, self.films = torch.tensor(users[0]), torch.tensor(films[0])
        self.genre_lists = torch.tensor(genre_lists[0])
        has_genre = pd.Series(genre_lists[1], dtype=str).str.get_dummies("|")
        self.has_genre = torch.tensor(has_genre.to_numpy(dtype=bool))
        self.labels = torch.tensor((frame["rating"] >= 4).to_numpy(), dtype=torch.float32)
        self.rows = {"user": len(users[1]), "film": len(films[1]), "genres": has_genre.shape[1]}

    def batch(self, samples: Tensor) -> Batch:
        has_genre = self.has_genre[self.genre_lists[samples]]
        indices = torch.cat([self.users[samples], self.films[samples], has_genre.nonzero()[:, 1]])
        lengths = torch.cat([torch.tensor([0] + [1] * 2 * len(samples)), has_genre.sum(1)])
        return Batch(indices, lengths.cumsum(0), self.labels[samples])


def pytorch_interaction(first: Tensor, others: Tensor) -> Tensor:
    """What `opsmith.dot_interaction` computes."""
    vectors = [first, *others.unbind(1)]
    dots = [(a * b).sum(1, keepdim=True) for a, b in itertools.combinations(vectors, 2)]
    return torch.cat([first, *dots], dim=1)


class Head(nn.Module):
    """The dense part of a DLRM: dot products between features, then a perceptron."""

    def __init__(self, features: int, interaction: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.interaction = interaction
        inputs = features * WIDTH + math.comb(features, 2)
        self.layers = nn.Sequential(
            nn.Linear(inputs, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1)
        )

    def forward(self, pooled: Tensor) -> Tensor:
        user, others = pooled.split([WIDTH, pooled.size(1) - WIDTH], dim=1)
        products = self.interaction(user, others.unflatten(1, (-1, WIDTH)))
        logits: Tensor = self.layers(torch.cat([products, others], dim=1))
        return logits.squeeze(1)


class Lookup:
    """Feeds a batch to one of opsmith's modules."""

    def __init__(self, tables: nn.Module) -> None:
        self.tables = tables

    def __call__(self, batch: Batch) -> Tensor:
        pooled: Tensor = self.tables(batch.indices, batch.offsets)
        return pooled


class Model:
    def __init__(
        self,
        embed: Callable[[Batch], Tensor],
        interaction: Callable[[Tensor, Tensor], Tensor],
        optimizers: Sequence[torch.optim.Optimizer] = (),
    ) -> None:
        torch.manual_seed(1)
        self.embed = embed
        self.head = Head(3, interaction)
        self.optimizers = [torch.optim.Adam(self.head.parameters(), 2e-3, fused=True), *optimizers]
        self.step_seconds: list[float] = []

    def train_on(self, batch: Batch) -> None:
        start = time.perf_counter()
        logits = self.head(self.embed(batch))
        nn.functional.binary_cross_entropy_with_logits(logits, batch.labels).backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self.step_seconds.append(time.perf_counter() - start)

    @torch.no_grad()
    def auc(self, batches: Sequence[Batch]) -> float:
        self.head.eval()
        scores = torch.cat([self.head(self.embed(batch)) for batch in batches])
        return movielens.auc(scores, torch.cat([batch.labels for batch in batches]).bool())


def make_models(rows: dict[str, int]) -> dict[str, Model]:
    bags = {name: nn.EmbeddingBag(n, WIDTH, mode="sum", sparse=True) for name, n in rows.items()}
    for bag in bags.values():
        nn.init.uniform_(bag.weight, -0.01, 0.01)

    # One call looks up every table, and the backward pass updates them.
    tables = opsmith.nn.TableBatchedEmbedding.from_embedding_bags(
        bags, opsmith.optim.Adagrad(EMBEDDING_RATE, EPS)
    )

    def embed_with_pytorch(batch: Batch) -> Tensor:
        inputs = zip(bags.values(), batch.by_feature, strict=True)
        return torch.cat([bag(*feature) for bag, feature in inputs], dim=1)

    sparse_adagrad = torch.optim.Adagrad([b.weight for b in bags.values()], EMBEDDING_RATE, eps=EPS)
    ours = Model(Lookup(tables), opsmith.dot_interaction)
    opsmith.accelerate_(ours.head)
    return {
        "opsmith": ours,
        "plain PyTorch": Model(embed_with_pytorch, pytorch_interaction, [sparse_adagrad]),
    }


def fit(frame: pd.DataFrame, epochs: int) -> tuple[dict[str, Model], list[Batch]]:
    """The trained models, and a random tenth of the ratings that they never saw."""
    torch.manual_seed(0)
    ratings = Ratings(frame)
    held_out, training = torch.randperm(len(frame)).tensor_split([len(frame) // 10])
    if len(ratings.labels[held_out].unique()) < 2:
        raise ValueError("too few ratings: the held-out tenth needs some below 4, and some not")
    shuffled = [training[torch.randperm(len(training))] for _ in range(epochs)]
    models = make_models(ratings.rows)

    with torch.sparse.check_sparse_tensor_invariants(False):
        for samples in track(torch.cat(shuffled).split(BATCH_SIZE), description="Training"):
            batch = ratings.batch(samples)
            for model in models.values():
                model.train_on(batch)
    return models, [ratings.batch(samples) for samples in held_out.split(REQUEST_SIZE)]


def score(models: dict[str, Model], tests: Sequence[Batch]) -> dict[str, tuple[float, float]]:
    """Each model's AUC, and its median seconds per step."""
    return {name: (m.auc(tests), statistics.median(m.step_seconds)) for name, m in models.items()}


def train(frame: pd.DataFrame, epochs: int) -> dict[str, tuple[float, float]]:
    return score(*fit(frame, epochs))


def serve(model: Model, tests: Sequence[Batch], row_type: str) -> tuple[int, float, float]:
    """The file's size, the AUC, and the median seconds per lookup, with tables of this type."""
    trained: Any = model.embed
    served = copy.copy(model)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tables.safetensors")
        opsmith.nn.QuantizedTableBatchedEmbedding.from_float(trained.tables, row_type).save(path)
        served.embed = Lookup(opsmith.nn.QuantizedTableBatchedEmbedding.open(path))
        seconds = [timeit.timeit(partial(served.embed, batch), number=1) for batch in tests]
        return path.stat().st_size, served.auc(tests), statistics.median(seconds)


def main() -> None:
    arguments = movielens.command_line(__doc__, epochs=2)
    try:
        frame = movielens.read(arguments.ratings) if arguments.ratings else movielens.sample()
        users, films = frame["user"].nunique(), frame["film"].nunique()
        print(f"{len(frame):,} MovieLens ratings by {users:,} users of {films:,} films")
        if (frame["genres"] == "").all():
            print("No movies.csv or movies.dat gives their genres, so the model does without.")
        models, tests = fit(frame, arguments.epochs)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(f"\n{'':14}{'held-out AUC':>14}{'step time':>12}")
    for name, (auc, seconds) in score(models, tests).items():
        print(f"{name:14}{auc:14.4f}{seconds * 1e3:9.2f} ms")
    print(f"\n{'served from':14}{'held-out AUC':>14}{'file size':>12}   lookup of {REQUEST_SIZE}")
    for row_type in ("float32", "int8", "int4"):
        size, auc, seconds = serve(models["opsmith"], tests, row_type)
        print(f"{row_type:14}{auc:14.4f}{size / 1e3:9.0f} kB{seconds * 1e6:12.0f} µs")


if __name__ == "__main__":
    main()
