"""Random numbers that depend only on their place in a stream, and never on the threads."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from opsmith._ops.library import direct, ops
from opsmith._torch_private import current_backward_pass

__all__ = ["Engine", "Generator", "Sobol"]

Engine = Literal[
    "philox",
    "threefry2x32",
    "threefry2x64",
    "threefry4x32",
    "threefry4x64",
    "xorwow",
    "mrg32k3a",
    "mt19937",
]

_PLACE = ("seed", "subsequence", "offset")
_FORMAT = 1

_draw_into, _sobol_into = direct(ops.draw_into.default), direct(ops.sobol_into.default)


def _backward_pass() -> int:
    return -1 if torch.compiler.is_dynamo_compiling() else current_backward_pass()


def _refuse_recomputation(placed_in: int) -> None:
    """Activation checkpointing runs a function again in the backward pass, and rewinds only
    PyTorch's own generators. `placed_in` is the pass in which a stream's place was last set."""
    if _backward_pass() not in (-1, placed_in) and torch.is_grad_enabled():
        raise RuntimeError(
            "a recomputed forward pass would draw other numbers than the first did: make the "
            "generator inside the checkpointed function, or draw outside it"
        )


class Generator:
    """A place in a stream of 32-bit words. Each method fills a tensor, returns it, and moves on.

    Give each Python thread, worker or rank a `subsequence` of its own.
    """

    def __init__(
        self, seed: int, engine: Engine = "philox", *, subsequence: int = 0, offset: int = 0
    ) -> None:
        self.load_state_dict(
            {
                "format": _FORMAT,
                "engine": engine,
                "seed": seed,
                "subsequence": subsequence,
                "offset": offset,
            }
        )

    def state_dict(self) -> dict[str, Any]:
        """The place in the stream, as plain numbers and a name, which JSON can hold."""
        place = zip(_PLACE, self._state.view(torch.uint64).tolist(), strict=True)
        return {"format": _FORMAT, "engine": self.engine, **dict(place)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("format") != _FORMAT:
            raise ValueError(
                f"a generator's state must have format {_FORMAT}, got {state.get('format')!r}"
            )
        if state.get("engine") not in get_args(Engine):
            raise ValueError(
                f"engine must be one of {get_args(Engine)}, got {state.get('engine')!r}"
            )
        for name in _PLACE:
            if not isinstance(state.get(name), int) or not 0 <= state[name] < 2**64:
                raise ValueError(
                    f"{name} must be an integer from 0 to 2^64 - 1, got {state.get(name)!r}"
                )
        place = torch.tensor([state[name] for name in _PLACE], dtype=torch.uint64, device="cpu")
        # An empty draw finds a place that the engine does not have.
        _draw_into(place.new_empty(0), place.view(torch.int64), state["engine"], "bits")
        self.engine: Engine = state["engine"]
        self._state, self._placed_in = place.view(torch.int64), _backward_pass()

    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.load_state_dict(state)

    def __repr__(self) -> str:
        seed, subsequence, offset = (self.state_dict()[name] for name in _PLACE)
        return f"Generator({seed}, {self.engine!r}, {subsequence=}, {offset=})"

    def bits_(self, out: Tensor) -> Tensor:
        """The stream's own bytes, as any dtype."""
        return self._fill(out, "bits")

    def uniform_(self, out: Tensor, low: float = 0, high: float = 1) -> Tensor:
        """Uniform numbers on (low, high], where PyTorch's are on [low, high)."""
        return self._fill(out, "uniform", low, high)

    def normal_(self, out: Tensor, mean: float = 0, std: float = 1) -> Tensor:
        return self._fill(out, "normal", mean, std)

    def log_normal_(self, out: Tensor, mean: float = 0, std: float = 1) -> Tensor:
        """Numbers whose logarithms are normal, with this `mean` and `std`."""
        return self._fill(out, "log_normal", mean, std)

    def bernoulli_(self, out: Tensor, p: float = 0.5) -> Tensor:
        return self._fill(out, "bernoulli", p)

    def poisson_(self, out: Tensor, rate: float) -> Tensor:
        return self._fill(out, "poisson", rate)

    def discrete_(self, out: Tensor, weights: Tensor | Sequence[float]) -> Tensor:
        """Each i, with a probability in proportion to `weights[i]`."""
        return self._fill(out, "discrete", 0, 1, torch.as_tensor(weights, dtype=torch.float64))

    def _fill(self, out: Tensor, *distribution: Any) -> Tensor:
        _refuse_recomputation(self._placed_in)
        _draw_into(out, self._state, self.engine, *distribution)
        return out


class Sobol:
    """Sobol's sequence. `position`, the number of the next point, is all its state.

    Args:
        directions: int32 or int64 `[dimensions, count]`, fractions of `2**bits`.
        shifts: `[dimensions]`, to exclusive-or each point with.
    """

    _placed_in = -1

    def __init__(
        self, directions: Tensor, bits: int = 32, *, shifts: Tensor | None = None, position: int = 0
    ) -> None:
        self.directions, self.bits, self.shifts, self.position = directions, bits, shifts, position
        self._placed_in = _backward_pass()
        self.draw(0)

    @classmethod
    def from_engine(cls, engine: torch.quasirandom.SobolEngine) -> "Sobol":
        """It goes on with the points that the engine would draw, scrambled or not."""
        return cls(
            engine.sobolstate.clone(),
            engine.MAXBIT,
            shifts=engine.shift.clone(),
            position=engine.num_generated,
        )

    @classmethod
    def from_polynomials(cls, rows: Iterable[tuple[int, Sequence[int]]], bits: int = 32) -> "Sobol":
        """From `(a, m)` for each dimension after the first, as in Joe and Kuo's tables."""
        table = [[1 << bits - i for i in range(1, bits + 1)]]
        for a, m in rows:
            degree = len(m)
            if (
                not m
                or not 0 <= a < 1 << degree - 1
                or any(x % 2 == 0 or not 0 < x < 2 << i for i, x in enumerate(m))
            ):
                raise ValueError(
                    f"dimension {len(table) + 1} has no such numbers as a = {a}, m = {m}"
                )
            v = [x << bits - i for i, x in enumerate(m[:bits], 1)]
            while len(v) < bits:
                number = v[-degree] ^ v[-degree] >> degree
                for k in range(1, degree):
                    number ^= v[-k] * (a >> degree - 1 - k & 1)
                v.append(number)
            table.append(v)
        return cls(torch.tensor(table, dtype=torch.uint64).view(torch.int64), bits)

    def draw(
        self, count: int, dtype: torch.dtype = torch.float32, *, normal: bool = False
    ) -> Tensor:
        """`[count, dimensions]`: fractions, their bits for an integer `dtype`, or normals."""
        _refuse_recomputation(self._placed_in)
        out = torch.empty(count, len(self.directions), dtype=dtype, device="cpu")
        _sobol_into(out, self.directions, self.bits, self.position, self.shifts, normal)
        self.position += count
        return out
