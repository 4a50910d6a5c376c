"""Trains a small HSTU model to predict each user's next film.

The same model is trained twice from the same weights: on opsmith, with the histories end to end,
and on plain PyTorch, with them padded. Each user's last film is held out.
Needs `pip install opsmith[examples]`.
"""

import copy
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import torch
from rich.progress import track
from torch import Tensor, nn
from torch.nn import functional

import movielens
import opsmith

LONGEST = 256
HEADS, HEAD_WIDTH, WIDTH = 2, 64, 64
LAYERS = 2
ALPHA = HEAD_WIDTH**-0.5
DROPOUT = 0.3
BATCH_SIZE = 32
NEGATIVES = 256
TEMPERATURE = 0.1


class Batch:
    """The latest films of some histories, end to end."""

    def __init__(self, histories: Sequence[Tensor]) -> None:
        latest = [history[-LONGEST:] for history in histories]
        lengths = torch.tensor([len(history) for history in latest])
        self.films = torch.cat(latest)
        self.offsets = functional.pad(lengths.cumsum(0), (1, 0))
        self.padded_films = nn.utils.rnn.pad_sequence(latest, batch_first=True)
        self.is_film = torch.arange(self.padded_films.size(1)) < lengths[:, None]


class Films:
    """Users' histories, with the films numbered from 0."""

    def __init__(self, histories: Sequence[Sequence[int]]) -> None:
        histories = [history for history in histories if len(history) >= 3]
        if not histories:
            raise ValueError("too few ratings: some user needs at least three")
        ids, numbers = torch.tensor([f for h in histories for f in h]).unique(return_inverse=True)
        whole = numbers.split([len(history) for history in histories])
        self.count = len(ids)
        self.known = [history[:-1] for history in whole]
        self.held_out = torch.stack([history[-1] for history in whole])
        self.ratings = torch.cat(self.known).bincount(minlength=self.count).float()

    def popularity(self, batch: Batch) -> Tensor:
        return self.ratings.repeat(len(batch.offsets) - 1, 1)

    def hit_rate(self, scores_of: Callable[[Batch], Tensor]) -> float:
        """How often the held-out film is among the ten best that its user has not rated yet."""
        hits = 0
        for first in range(0, len(self.known), BATCH_SIZE):
            users = slice(first, first + BATCH_SIZE)
            scores = scores_of(Batch(self.known[users]))
            for row, history in zip(scores, self.known[users], strict=True):
                row[history] = -torch.inf
            best = scores.topk(min(10, self.count)).indices
            hits += int((best == self.held_out[users, None]).sum())
        return hits / len(self.known)


def jagged_attention(q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
    """For [tokens, heads, width]."""
    return opsmith.hstu_attention(q, k, v, batch.offsets, max_seq_len=LONGEST, alpha=ALPHA)


def padded_attention(q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
    """For [users, longest, heads, width]. Padding comes last, so no film sees any."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    weights = functional.silu(ALPHA * q @ k.mT).tril() / LONGEST
    return (weights @ v).transpose(1, 2)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.project = nn.Linear(WIDTH, 4 * HEADS * HEAD_WIDTH)
        self.attended_norm = nn.LayerNorm(HEADS * HEAD_WIDTH, eps=1e-6)
        self.output = nn.Sequential(nn.Dropout(DROPOUT), nn.Linear(HEADS * HEAD_WIDTH, WIDTH))

    def forward(self, x: Tensor, attend: Callable[..., Tensor], batch: Batch) -> Tensor:
        projected = functional.silu(self.project(self.norm(x)))
        gate, q, k, v = projected.unflatten(-1, (4, HEADS, HEAD_WIDTH)).unbind(-3)
        attended = self.attended_norm(attend(q, k, v, batch).flatten(-2))
        change: Tensor = self.output(gate.flatten(-2) * attended)
        return x + change


class Hstu(nn.Module):
    def __init__(self, films: int) -> None:
        super().__init__()
        self.padded = False
        self.films = nn.Embedding(films, WIDTH)
        nn.init.normal_(self.films.weight, std=0.02)
        self.dropout = nn.Dropout(DROPOUT)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))

    def forward(self, batch: Batch) -> Tensor:
        """For each film of the batch, a direction in which to look for the next."""
        x = self.dropout(
            WIDTH**0.5 * self.films(batch.padded_films if self.padded else batch.films)
        )
        for layer in self.layers:
            x = layer(x, padded_attention if self.padded else jagged_attention, batch)
        return functional.normalize(x[batch.is_film] if self.padded else x, dim=1)

    def loss(self, batch: Batch, next_films: Tensor, negatives: Tensor) -> Tensor:
        """A softmax over each next film and a sample of the others."""
        directions = self(batch) / TEMPERATURE
        right, wrong = (functional.normalize(self.films(f), dim=1) for f in (next_films, negatives))
        scores = torch.cat([(directions * right).sum(1, keepdim=True), directions @ wrong.T], 1)
        return -scores.log_softmax(1)[:, 0].mean()

    @torch.no_grad()
    def scores_of_next(self, batch: Batch) -> Tensor:
        last: Tensor = self.eval()(batch)[batch.offsets[1:] - 1]
        return last @ functional.normalize(self.films.weight, dim=1).T


def make_models(films: int) -> dict[str, Hstu]:
    torch.manual_seed(0)
    jagged = Hstu(films)
    padded = copy.deepcopy(jagged)
    padded.padded = True
    return {"opsmith": opsmith.accelerate_(jagged), "padded PyTorch": padded}


def train(models: dict[str, Hstu], films: Films, epochs: int) -> dict[str, float]:
    """Returns each model's median seconds per step."""
    optimizers = {n: torch.optim.Adam(m.parameters(), 3e-3, fused=True) for n, m in models.items()}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    order = torch.cat([torch.randperm(len(films.known)) for _ in range(epochs)])
    for users in track(order.split(BATCH_SIZE), description="Training"):
        histories = [films.known[user] for user in users]
        batch = Batch([history[:-1] for history in histories])
        next_films = Batch([history[1:] for history in histories]).films
        negatives = torch.randint(films.count, (NEGATIVES,))
        for name, model in models.items():
            start = time.perf_counter()
            model.loss(batch, next_films, negatives).backward()
            optimizers[name].step()
            optimizers[name].zero_grad()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def main() -> None:
    arguments = movielens.command_line(__doc__, epochs=12)
    try:
        films = Films(movielens.histories(arguments.ratings))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(f"MovieLens histories of {len(films.known):,} users, with {films.count:,} films")
    models = make_models(films.count)
    seconds = train(models, films, arguments.epochs)
    print(f"\n{'':16}{'hit rate at 10':>16}{'step time':>12}")
    for name, model in models.items():
        print(f"{name:16}{films.hit_rate(model.scores_of_next):16.3f}{seconds[name] * 1e3:9.1f} ms")
    print(f"{'most popular':16}{films.hit_rate(films.popularity):16.3f}")


if __name__ == "__main__":
    main()
