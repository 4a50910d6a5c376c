"""Runs the product of a Linear or LinearParallel case, and compares it with float64."""

import concurrent.futures
import functools
import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opsmith._collective.communicator import Communicator
from opsmith._collective.matmul import matmul_all_reduce
from opsmith.cases.case import DTYPES, MismatchError, Spec, check_limits
from opsmith.formats import FractalNZ

Data = dict[str, Tensor]

_SIDE = 1024
"""The float64 product is made in squares of this size."""


def matrices_of(weight: Spec) -> tuple[int, int, int]:
    """How many there are, and their rows and columns. Four axes are fractal_nz."""
    if len(weight.shape) == 4:
        count, strips, rows, width = weight.shape
        return count, rows, strips * width
    return math.prod(weight.shape[:-2]), weight.shape[-2], weight.shape[-1]


@dataclass(frozen=True)
class Product:
    """Attributes:
    inputs: "x" and "weight", and any of "bias", "offset", "scale", "token_scale" and "residual".
    middle_batch: `x` and the output are `[M, batch, ...]`.
    tolerance_depth: The length of sum that decides the tolerance.
    """

    inputs: Mapping[str, Spec]
    out: Spec
    transpose_weight: bool
    tolerance_depth: int
    transpose_x: bool = False
    middle_batch: bool = False
    ranks: int = 1
    group_size: int = 0

    def execute(self) -> None:
        check_limits([*self.inputs.values(), self.out], self.ranks)
        if not self._run(self.inputs):
            self._run({role: Spec(*spec[:3]) for role, spec in self.inputs.items()})

    def _run(self, specs: Mapping[str, Spec]) -> bool:
        """Returns whether the data could have shown a product that is missing."""
        data = [
            self._arranged({role: _draw(spec) for role, spec in specs.items()})
            for _ in range(self.ranks)
        ]
        for rank in data[1:]:
            rank.pop("residual", None)
        with concurrent.futures.ThreadPoolExecutor(self.ranks) as threads:
            compute = functools.partial(self._compute, secrets.token_hex(16))
            first, *others = threads.map(compute, range(self.ranks), data)
        if not all(torch.equal(first.view(torch.uint8), y.view(torch.uint8)) for y in others):
            raise MismatchError("the ranks' results differ")
        telling = self._compare(first, data)
        return telling and all(rank["x"].amin() < rank["x"].amax() for rank in data)

    def _arranged(self, data: Data) -> Data:
        """Gives each tensor a leading axis with an entry for each weight matrix."""
        count, rows, columns = matrices_of(self.inputs["weight"])
        n = rows if self.transpose_weight else columns
        x = data["x"].mT if self.transpose_x else data["x"]
        x = x.transpose(0, 1) if self.middle_batch else x
        data["x"] = x = x.reshape(count, -1, x.size(-1))
        weight = data["weight"]
        data["weight"] = weight if weight.dim() == 4 else weight.view(count, rows, columns)
        for role in data.keys() & {"bias", "offset", "scale"}:
            # Rows are groups of the one matrix, or else there is one for each matrix.
            by_row = data[role].view(-1, 1, data[role].size(-1))
            data[role] = (by_row.transpose(0, 1) if self.group_size else by_row).expand(
                count, -1, n
            )
        if "token_scale" in data:
            tokens = data["token_scale"].view(1, -1)
            data["token_scale"] = tokens.repeat(count, x.size(1) // tokens.size(1))
        if "residual" in data:
            data["residual"] = data["residual"].view(count, -1, n).expand(-1, x.size(1), -1)
        return data

    def _compute(self, name: str, rank: int, data: Data) -> Tensor:
        communicator = Communicator.on_host(name, rank, self.ranks)
        results = []
        for number, x in enumerate(data["x"]):
            given = {role: tensor[number] for role, tensor in data.items()}
            x2: Any = given["weight"]
            if x2.dim() == 3:
                x2 = FractalNZ(x2[None], matrices_of(self.inputs["weight"])[1:])
            elif self.inputs["weight"].format == "fractal_nz":
                x2 = FractalNZ.from_matrix(x2)
            x2 = x2.t() if self.transpose_weight else x2
            options: dict[str, Any] = {
                "x3": given.get("residual"),
                "y_dtype": DTYPES[self.out.dtype],
            }
            options["bias"] = given["bias"][0] if "bias" in given else None
            if x.dtype == torch.int8:
                options |= {
                    "dequant_scale": given["scale"],
                    "pertoken_scale": given.get("token_scale"),
                }
            elif "scale" in given:
                for role in given.keys() & {"scale", "offset"}:
                    options[f"antiquant_{role}"] = given[role].T.contiguous().T
                x, x2, options["antiquant_group_size"] = _in_eights(x, x2, self.group_size)
            results.append(matmul_all_reduce(x, x2, communicator, **options))
        return torch.stack(results)

    def _compare(self, actual: Tensor, data: list[Data]) -> bool:
        depth, dtype = self.tolerance_depth, self.out.dtype
        bits = {"float16": 8, "bf16": 7, "float": 11}[dtype] - (depth >= 2048)
        tolerance = 2.0 ** -(bits - (dtype == "float" and depth >= 16384))
        telling = False
        for number, result in enumerate(actual):
            weights = [self._weight(rank["weight"][number]) for rank in data]
            for row in range(0, result.size(0), _SIDE):
                for column in range(0, result.size(1), _SIDE):
                    rows, columns = slice(row, row + _SIDE), slice(column, column + _SIDE)
                    terms = [
                        self._exact(
                            {role: t[number] for role, t in rank.items()} | {"weight": weight},
                            rows,
                            columns,
                        )
                        for rank, weight in zip(data, weights, strict=True)
                    ]
                    product, expected = (
                        torch.stack(each).sum(0) for each in zip(*terms, strict=True)
                    )
                    got, allowed = result[rows, columns], tolerance * expected.abs().clamp(min=1)
                    rounded = expected.to(got.dtype)
                    right = (
                        ((got - expected).abs() <= allowed)
                        | (got == rounded)
                        | (got.isnan() & rounded.isnan())
                    )
                    if not right.all():
                        i, j = (~right).nonzero()[0].tolist()
                        raise MismatchError(
                            f"row {row + i}, column {column + j} of product {number} is "
                            f"{got[i, j]:.7g}, but should be {expected[i, j]:.7g}"
                        )
                    telling |= bool(((product.abs() > 4 * allowed) & rounded.isfinite()).any())
        return telling

    def _weight(self, stored: Tensor) -> Tensor:
        """`[K, N]`."""
        matrix = torch.cat(stored.unbind(), dim=1) if stored.dim() == 3 else stored
        return matrix.T if self.transpose_weight else matrix

    def _exact(self, given: Data, rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        """One rank's scaled product alone, and its whole term."""
        x, weight = given["x"][rows].double(), given["weight"][:, columns].double()
        zeros = torch.zeros(1, weight.size(1), dtype=torch.float64)
        by_column = {
            role: _value_of(given[role][:, columns]) if role in given else zeros + default
            for role, default in (("bias", 0), ("offset", 0), ("scale", 1))
        }
        factor = by_column["scale"]
        if given["x"].dtype != torch.int8:
            groups = torch.arange(len(weight)) // (self.group_size or len(weight))
            offset = by_column["offset"].expand_as(factor)
            weight, factor = (weight + offset[groups]) * factor[groups], zeros + 1
        if "token_scale" in given:
            factor = factor * given["token_scale"][rows, None]
        product = x @ weight * factor
        term = product + by_column["bias"] * factor
        return product, term + given["residual"][rows, columns] if "residual" in given else term


def _draw(spec: Spec) -> Tensor:
    low, high = {"zero": (0, 0), "one": (1, 1)}.get(spec.generator, spec.range)
    packed = spec.dtype in ("int64", "uint64")
    out = torch.empty(spec.shape, dtype=torch.float32 if packed else DTYPES[spec.dtype])
    for part in out.view(-1).split(1 << 22):
        values = torch.rand(len(part)) * (high - low) + low
        # Packed scales are whole numbers, since packing keeps only ten bits of a fraction.
        part.copy_(values.floor() if packed else values)
    return out.view(torch.int32).long() & 0xFFFFFFFF if packed else out


def _value_of(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.int64:
        return (tensor & 0xFFFFE000).int().view(torch.float32).double()
    return tensor.double()


def _in_eights(
    x: Tensor, x2: Tensor | FractalNZ, group: int
) -> tuple[Tensor, Tensor | FractalNZ, int]:
    """ATB has groups of any size. Zeros after each one bring it to a size that opsmith takes."""
    group = min(group, x.size(1))
    if group % 8 == 0:
        return x, x2, group

    def spread(rows: Tensor) -> Tensor:
        groups = functional.pad(rows, (0, -rows.size(1) % group)).unflatten(1, (-1, group))
        return functional.pad(groups, (0, -group % 8)).flatten(1)

    matrix = x2.to_matrix() if isinstance(x2, FractalNZ) else x2
    return spread(x), spread(matrix.T).T, group + -group % 8
