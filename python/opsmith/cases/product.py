"""Runs the product of a Linear or LinearParallel case, and compares it with float64."""

import concurrent.futures
import functools
import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from opsmith import formats
from opsmith._collective.communicator import Communicator
from opsmith._collective.matmul import matmul_all_reduce
from opsmith.cases.case import DTYPES, MismatchError, Spec, check_limits
from opsmith.cases.operands import has_codes, is_in_tiles, matrices_of
from opsmith.formats import FractalNZ

Data = dict[str, Tensor]
Exchange = Literal["all_reduce", "reduce_scatter", "all_gather"]

_SIDE = 1024
"""The float64 product is made in squares of this size."""


@dataclass(frozen=True)
class Product:
    """Attributes:
    inputs: "x" and "weight", and any of "bias", "offset", "scale", "token_scale" and "residual".
    out: What each rank gets.
    middle_batch: `x` and the output are `[M, batch, ...]`.
    exchange: "all_gather" joins the ranks' `x` first, and the others sum their products.
    tolerance_factor: ATB chooses the tolerance by this times K.
    """

    inputs: Mapping[str, Spec]
    out: Spec
    transpose_weight: bool
    transpose_x: bool = False
    middle_batch: bool = False
    ranks: int = 1
    exchange: Exchange = "all_reduce"
    group_size: int = 0
    tolerance_factor: int = 1

    def execute(self) -> None:
        # An empty tensor's other axes still decide how much work there is.
        specs = [*self.inputs.values(), self.out]
        check_limits([s._replace(shape=tuple(filter(None, s.shape))) for s in specs], self.ranks)
        if not self._run(self.inputs):
            self._run({role: Spec(*spec[:3]) for role, spec in self.inputs.items()})

    def _run(self, specs: Mapping[str, Spec]) -> bool:
        """Returns whether the data could have shown a product that is missing."""
        data = [
            self._arranged({role: _draw(spec) for role, spec in specs.items()})
            for _ in range(self.ranks)
        ]
        for rank in data[1:] if self.exchange != "all_gather" else ():
            rank.pop("residual", None)
        with concurrent.futures.ThreadPoolExecutor(self.ranks) as threads:
            compute = functools.partial(self._compute, secrets.token_hex(16))
            results = list(threads.map(compute, range(self.ranks), data))
        if self.exchange == "all_gather":
            joined = {"x": torch.cat([rank["x"] for rank in data], dim=1)}
            each = [self._compare(y, [d | joined]) for y, d in zip(results, data, strict=True)]
            telling = all(each)
        elif self.exchange == "reduce_scatter":
            telling = self._compare(torch.cat(results, dim=1), data)
        elif all(torch.equal(results[0].view(torch.uint8), y.view(torch.uint8)) for y in results):
            telling = self._compare(results[0], data)
        else:
            raise MismatchError("the ranks' results differ")
        return telling and all(_varies(rank["x"]) for rank in data)

    def _arranged(self, data: Data) -> Data:
        """Gives each tensor a leading axis with an entry for each weight matrix."""
        count, rows, columns = matrices_of(self.inputs["weight"])
        n = rows if self.transpose_weight else columns
        x = data["x"].mT if self.transpose_x else data["x"]
        x = x.transpose(0, 1) if self.middle_batch else x
        batches = count if math.prod(x.shape[:-2]) == count else 1
        m = math.prod(x.shape[:-1]) // batches
        data["x"] = x.reshape(batches, m, x.size(-1)).expand(count, -1, -1)
        m *= self.ranks if self.exchange == "all_gather" else 1
        if not is_in_tiles(self.inputs["weight"]):
            data["weight"] = data["weight"].view(count, rows, columns)
        if has_codes(self.inputs["weight"]):
            k = columns if self.transpose_weight else rows
            data.setdefault(
                "scale", torch.ones(-(-k // self.group_size) if self.group_size and k else 1, 1)
            )
        for role in data.keys() & {"bias", "offset", "scale"}:
            # Rows are groups of the one matrix, or else there is one for each matrix.
            by_row = data[role].view(-1, 1, math.prod(data[role].shape[-1:]))
            by_row = by_row.transpose(0, 1) if self.group_size else by_row
            data[role] = by_row.expand(count, -1, n)
        for role in data.keys() & {"token_scale", "residual"}:
            width = n if role == "residual" else 1
            given = data[role].view(-1, width)
            data[role] = given.repeat(count * m // len(given), 1).view(count, m, width)
        return data

    def _compute(self, name: str, rank: int, data: Data) -> Tensor:
        group, alone = Communicator.on_host(name, rank, self.ranks), Communicator.on_host("", 0, 1)
        results = []
        for number in range(len(data["x"])):
            given = {role: tensor[number] for role, tensor in data.items()}
            if self.exchange == "all_gather":
                given["x"] = group.all_gather(given["x"])
            x1, x2, options = self._arguments(given)
            y = matmul_all_reduce(
                x1, x2, group if self.exchange == "all_reduce" else alone, **options
            )
            results.append(group.reduce_scatter(y) if self.exchange == "reduce_scatter" else y)
        return torch.stack(results).to(DTYPES[self.out.dtype])

    def _arguments(self, given: Data) -> tuple[Tensor, Tensor | FractalNZ, dict[str, Any]]:
        """Those of `matmul_all_reduce`. Where it has no mode for the dtypes, some are widened."""
        x, x3, dtype = given["x"], given.get("residual"), DTYPES[self.out.dtype]
        x2: Any = given["weight"]
        if x2.dim() == 3:
            x2 = FractalNZ(x2[None], matrices_of(self.inputs["weight"])[1:])
        elif self.inputs["weight"].format == "fractal_nz":
            x2 = FractalNZ.from_matrix(x2)
        x2 = x2.t() if self.transpose_weight else x2
        options: dict[str, Any] = {
            f"{name}_dtype": "hifloat8"
            for name, role in (("x1", "x"), ("x2", "weight"))
            if self.inputs[role].dtype == "hifloat8"
        }
        if "bias" in given:
            bias = given["bias"][0]
            if _bias_comes_last(given):
                x3 = bias.float().expand(len(x), -1) + (0 if x3 is None else x3)
            else:
                options["bias"] = (
                    bias if x.dtype == torch.int8 or bias.is_floating_point() else bias.float()
                )
        if has_codes(self.inputs["x"]):
            options["dequant_scale"] = given["scale"]
            options["pertoken_scale"] = (
                given["token_scale"][:, 0] if "token_scale" in given else None
            )
        elif "scale" in given:
            scale = given["scale"]
            if not scale.is_floating_point() or given.get("offset", scale).dtype != scale.dtype:
                scale = _value_of(scale).float()
            options["antiquant_scale"] = scale.T.contiguous().T
            if "offset" in given:
                offset = given["offset"].to(scale.dtype).expand_as(scale)
                options["antiquant_offset"] = offset.T.contiguous().T
            x, x2, options["antiquant_group_size"] = _in_eights(x, x2, self.group_size)
        elif x.dtype != given["weight"].dtype:
            x, x2 = x.float(), (x2.to_matrix() if isinstance(x2, FractalNZ) else x2).float()
        # Only one rank has the residual, so its dtype is taken from the case.
        other_addend = self.inputs.get("residual", self.out).dtype != self.out.dtype
        if self.exchange == "reduce_scatter" or other_addend or _bias_comes_last(given):
            x3, dtype = None if x3 is None else x3.float(), torch.float32
        return x, x2, options | {"x3": x3, "y_dtype": dtype}

    def _compare(self, actual: Tensor, data: list[Data]) -> bool:
        depth, dtype = self.tolerance_factor * data[0]["x"].size(-1), self.out.dtype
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
        matrix = stored.transpose(0, 1).flatten(1) if stored.dim() == 3 else stored
        return matrix.T if self.transpose_weight else matrix

    def _exact(self, given: Data, rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        """One rank's scaled product alone, and its whole term."""
        x, weight = _value_of(given["x"][rows]), _value_of(given["weight"][:, columns])
        zeros = torch.zeros(1, weight.size(1), dtype=torch.float64)
        by_column = {
            role: _value_of(given[role][:, columns]) if role in given else zeros + default
            for role, default in (("bias", 0), ("offset", 0), ("scale", 1))
        }
        factor = by_column["scale"]
        if not has_codes(self.inputs["x"]):
            groups = torch.arange(len(weight)) // (self.group_size or len(weight) or 1)
            offset = by_column["offset"].expand_as(factor)
            weight, factor = (weight + offset[groups]) * factor[groups], zeros + 1
        if "token_scale" in given:
            factor = factor * given["token_scale"][rows]
        product = x @ weight * factor
        term = product + by_column["bias"] * (1 if _bias_comes_last(given) else factor)
        return product, term + given["residual"][rows, columns] if "residual" in given else term


def _bias_comes_last(given: Data) -> bool:
    """Integer sums take an int32 bias before the scales, and one of floats after them."""
    return given["x"].dtype == torch.int8 and "bias" in given and given["bias"].is_floating_point()


def _varies(x: Tensor) -> bool:
    x = x.view(torch.uint8) if x.itemsize == 1 else x
    return bool(x.amin() < x.amax())


def _draw(spec: Spec) -> Tensor:
    low, high = {"zero": (0, 0), "one": (1, 1)}.get(spec.generator, spec.range)
    packed = spec.dtype in ("int64", "uint64")
    out = torch.empty(spec.shape, dtype=torch.float32 if packed else DTYPES[spec.dtype])
    for part in out.view(-1).split(1 << 22):
        values = torch.rand(len(part)) * (high - low) + low
        if spec.dtype == "hifloat8":
            values = formats.quantize(values[None], "hifloat8", block=None).codes[0]
        # Packed scales are whole numbers, since packing keeps only ten bits of a fraction.
        part.copy_(values.floor() if packed else values)
    return out.view(torch.int32).long() & 0xFFFFFFFF if packed else out


def _value_of(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.int64:
        return (tensor & 0xFFFFE000).int().view(torch.float32).double()
    if tensor.dtype == torch.uint8:
        return formats.ScaledMatrix(tensor, "hifloat8").dequantize().double()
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
