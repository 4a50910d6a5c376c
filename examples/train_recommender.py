"""Trains a small DLRM to predict whether a user rates a film 4 or more.

The same model is trained twice from the same weights: on opsmith, and on plain PyTorch. The whole
model is then compiled, saved, opened again and served.
Needs `pip install opsmith[examples]`.
"""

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
DELTAS = 4


@dataclass
class Batch:
    """Bags of user, film and genres, feature by feature."""

    indices: Tensor
    offsets: Tensor
    labels: Tensor

    def __post_init__(self) -> None:
        self.arguments = self.indices, self.offsets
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


class Dlrm(nn.Module):
    """On opsmith, one call looks up every table, and the backward pass updates them."""

    def __init__(self, bags: dict[str, nn.EmbeddingBag]) -> None:
        super().__init__()
        optimizer = opsmith.optim.Adagrad(EMBEDDING_RATE, EPS)
        self.tables = opsmith.nn.TableBatchedEmbedding.from_embedding_bags(bags, optimizer)
        self.head = opsmith.accelerate_(Head(len(bags), opsmith.dot_interaction))

    def forward(self, indices: Tensor, offsets: Tensor) -> Tensor:
        logits: Tensor = self.head(self.tables(indices, offsets))
        return logits


class PlainDlrm(nn.Module):
    def __init__(self, bags: dict[str, nn.EmbeddingBag]) -> None:
        super().__init__()
        self.tables, self.head = nn.ModuleList(bags.values()), Head(len(bags), pytorch_interaction)

    def forward(self, *features: tuple[Tensor, Tensor]) -> Tensor:
        pooled = [bag(*feature) for bag, feature in zip(self.tables, features, strict=True)]
        logits: Tensor = self.head(torch.cat(pooled, dim=1))
        return logits


@torch.no_grad()
def auc_of(predict: Callable[[Batch], Tensor], batches: Sequence[Batch]) -> float:
    scores = torch.cat([predict(batch) for batch in batches])
    return movielens.auc(scores, torch.cat([batch.labels for batch in batches]).bool())


class Trainer:
    def __init__(self, model: Dlrm | PlainDlrm, *optimizers: torch.optim.Optimizer) -> None:
        self.model = model
        self.optimizers = [torch.optim.Adam(model.head.parameters(), 2e-3, fused=True), *optimizers]
        self.step_seconds: list[float] = []

    def predict(self, batch: Batch) -> Tensor:
        is_plain = isinstance(self.model, PlainDlrm)
        logits: Tensor = self.model(*(batch.by_feature if is_plain else batch.arguments))
        return logits

    def train_on(self, batch: Batch) -> None:
        start = time.perf_counter()
        nn.functional.binary_cross_entropy_with_logits(self.predict(batch), batch.labels).backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self.step_seconds.append(time.perf_counter() - start)


def make_trainers(rows: dict[str, int]) -> dict[str, Trainer]:
    bags = {name: nn.EmbeddingBag(n, WIDTH, mode="sum", sparse=True) for name, n in rows.items()}
    for bag in bags.values():
        nn.init.uniform_(bag.weight, -0.01, 0.01)
    ours, plain = Dlrm(bags), PlainDlrm(bags)
    plain.head.load_state_dict(ours.head.state_dict())
    sparse_adagrad = torch.optim.Adagrad(plain.tables.parameters(), EMBEDDING_RATE, eps=EPS)
    return {"opsmith": Trainer(ours), "plain PyTorch": Trainer(plain, sparse_adagrad)}


def files_in(folder: Path) -> list[Path]:
    names = ["base", *(f"delta-{number + 1}" for number in range(DELTAS))]
    return [folder / f"{name}.safetensors" for name in names]


def fit(frame: pd.DataFrame, epochs: int, folder: Path) -> tuple[dict[str, Trainer], list[Batch]]:
    """The trained models, and a random tenth of the ratings that they never saw. The folder gets
    the model as it is after a part of the training, and then a delta after each further part."""
    torch.manual_seed(0)
    ratings = Ratings(frame)
    held_out, training = torch.randperm(len(frame)).tensor_split([len(frame) // 10])
    if len(ratings.labels[held_out].unique()) < 2:
        raise ValueError("too few ratings: the held-out tenth needs some below 4, and some not")
    tests = [ratings.batch(samples) for samples in held_out.split(REQUEST_SIZE)]
    shuffled = torch.cat([training[torch.randperm(len(training))] for _ in range(epochs)])
    trainers = make_trainers(ratings.rows)

    publisher = opsmith.Publisher(trainers["opsmith"].model, tests[0].arguments, tables="int8")
    folder.mkdir(parents=True, exist_ok=True)
    parts = list(zip(shuffled.tensor_split(1 + DELTAS), files_in(folder), strict=True))
    with torch.sparse.check_sparse_tensor_invariants(False):
        for number, (part, path) in enumerate(track(parts, description="Training")):
            for samples in part.split(BATCH_SIZE):
                batch = ratings.batch(samples)
                for trainer in trainers.values():
                    trainer.train_on(batch)
            (publisher.save if number == 0 else publisher.save_delta)(path)
    for trainer in trainers.values():
        trainer.model.eval()
    return trainers, tests


def score(trainers: dict[str, Trainer], tests: Sequence[Batch]) -> dict[str, tuple[float, float]]:
    """Each model's AUC, and its median seconds per step."""
    return {
        name: (auc_of(trainer.predict, tests), statistics.median(trainer.step_seconds))
        for name, trainer in trainers.items()
    }


def serve(files: Sequence[Path], tests: Sequence[Batch]) -> tuple[int, float, float]:
    """Of a saved model and any deltas: the first file's size, the AUC, and the median seconds per
    request. It needs none of the model's code."""
    program = opsmith.load(files[0], tables="mapped")
    for delta in files[1:]:
        program.apply_delta(delta)
    auc = auc_of(lambda batch: program(*batch.arguments), tests)
    seconds = [timeit.timeit(partial(program, *batch.arguments), number=1) for batch in tests]
    return files[0].stat().st_size, auc, statistics.median(seconds)


def serve_each_way(
    model: nn.Module, tests: Sequence[Batch], folder: Path
) -> dict[str, tuple[int, float, float]]:
    results = {}
    with tempfile.TemporaryDirectory() as own:
        for row_type in ("float32", "int4", "int8"):
            path = Path(own, f"{row_type}.safetensors")
            opsmith.compile(model, tests[0].arguments, tables=row_type).save(path)
            results[f"{row_type} tables"] = serve([path], tests)
    return results | {f"int8, by {DELTAS} deltas": serve(files_in(folder), tests)}


def run(ratings: Path | None, epochs: int, folder: Path) -> None:
    frame = movielens.read(ratings) if ratings else movielens.sample()
    users, films = frame["user"].nunique(), frame["film"].nunique()
    print(f"{len(frame):,} MovieLens ratings by {users:,} users of {films:,} films")
    if (frame["genres"] == "").all():
        print("No movies.csv or movies.dat gives their genres, so the model does without.")
    trainers, tests = fit(frame, epochs, folder)
    print(f"\n{'trained on':18}{'held-out AUC':>14}{'step time':>12}")
    for name, (auc, seconds) in score(trainers, tests).items():
        print(f"{name:18}{auc:14.4f}{seconds * 1e3:9.2f} ms")
    served = serve_each_way(trainers["opsmith"].model, tests, folder)
    print(f"\nserved from a file{'held-out AUC':>14}{'file size':>12}   request of {REQUEST_SIZE}")
    for name, (size, auc, seconds) in served.items():
        print(f"{name:18}{auc:14.4f}{size / 1e3:9.0f} kB{seconds * 1e6:13.0f} µs")


def main() -> None:
    arguments = movielens.command_line(__doc__, epochs=2, publishes=True)
    try:
        with tempfile.TemporaryDirectory() as folder:
            run(arguments.ratings, arguments.epochs, arguments.publish or Path(folder))
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
