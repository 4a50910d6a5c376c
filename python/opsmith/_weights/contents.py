"""The values of a quantized weight, which all its views share."""

import dataclasses
import math
import weakref
from typing import Any

import torch
from torch import Tensor

from opsmith import _memory, formats
from opsmith._ops.library import direct, ops
from opsmith._torch_private import version_of
from opsmith._weights.layout import Layout
from opsmith.formats import ScaledMatrix

ARRAYS = ("codes", "scales", "offsets")
"""The tensors of the portable form."""

_quantize_into = direct(ops.quantize_into.default)


class Contents:
    """`tensors` has one of four forms. Only `floats` is ever written to, so copies share the rest.

    - `packed`: the bytes that the kernels read, which suit one instruction set and one release.
    - `codes`, with any `scales` and `offsets`: the portable form, which a saved program holds.
    - `floats`: the plain weight, after something has written to it.
    - Nothing: the weight was built on the meta device, and waits for a checkpoint.

    `plans` is a handle to what the core has planned for the packed bytes. It is never stored.
    """

    def __init__(
        self, layout: Layout, tensors: dict[str, Tensor] | None = None, plans: Tensor | None = None
    ) -> None:
        self.layout, self.tensors, self.plans = layout, tensors or {}, plans
        self._lent: weakref.ref[Tensor] | None = None

    @classmethod
    def quantized(cls, weight: Tensor, layout: Layout) -> "Contents":
        if weight.is_meta:
            return cls(layout)
        dtype = torch.float32 if weight.dtype == torch.float64 else weight.dtype
        values = layout.matrix_of(weight.detach().to("cpu", dtype))
        matrix = layout.empty("cpu")
        are_filters = layout.order.endswith("filters")
        importance = "equal" if are_filters else "inverse_variance"
        taps = math.prod(layout.shape[2:]) if are_filters and layout.activations else 0
        # Each expert has inputs of its own, so the search weighs its columns on their own.
        stacked = len(layout.shape) == 3 and layout.block[0] == 1
        for part in range(parts := layout.shape[0] if stacked else 1):
            rows = slice(part * len(values) // parts, (part + 1) * len(values) // parts)
            arrays: Any = {name: array[rows] for name, array in matrix._arrays().items()}
            into = dataclasses.replace(matrix, **arrays) if stacked else matrix
            _quantize_into(values[rows], *into._arguments(), True, importance, taps)
        if layout.format == "float16" and matrix.codes.isinf().any() and not values.isinf().any():
            raise ValueError(f"a weight of {float(values.abs().max())} overflows float16")
        return cls.packing(matrix, layout)

    @classmethod
    def packing(cls, matrix: formats.ScaledMatrix, layout: Layout) -> "Contents":
        # Autograd could not save an inference tensor, if the weight is later used with gradients.
        with torch.inference_mode(False), torch.no_grad():
            packed = _memory.use_huge_pages(ops.pack_weights(*matrix._arguments()))
            return cls(layout.holding(matrix), {"packed": packed}, ops._new_plans())

    def copy(self) -> "Contents":
        """For contents that are not floats."""
        return Contents(self.layout, self.tensors, self.plans)

    def become(self, other: "Contents") -> None:
        self.layout, self.tensors, self.plans = other.layout, other.tensors, other.plans
        self._lent = None

    def require_values(self) -> None:
        if not self.tensors:
            raise RuntimeError(
                f"this layer ({self.layout}) has no weights yet: load a state_dict into it"
            )

    def unpacked(self) -> ScaledMatrix:
        """A copy of the codes and scales. If there are none yet, it is on the meta device."""
        if "floats" in self.tensors:
            raise ValueError("the weight has been written to, so it holds floats and no codes")
        if "codes" in self.tensors:
            return self.layout.matrix({name: t.clone() for name, t in self.tensors.items()})
        matrix = self.layout.empty("cpu" if self.tensors else "meta")
        if self.tensors:
            ops.unpack_weights_into(self.tensors["packed"], *matrix._arguments())
        return matrix

    def stored(self) -> dict[str, Tensor]:
        """The arrays that files hold. The codes have one axis more than the float weight, so no
        float layer can take them for its own."""
        arrays = self.unpacked()._arrays()
        arrays["codes"] = arrays["codes"][(None,) * (len(self.layout.shape) - 1)].detach()
        return arrays

    def portable(self) -> dict[str, Tensor]:
        """`stored`, as the same tensors for as long as some program holds them."""
        if "codes" in self.tensors:
            return self.tensors
        self.require_values()
        codes: Any = self._lent and self._lent()
        if codes is None or version_of(codes) != codes._lent_version:
            with torch.inference_mode(False):
                arrays = self.stored()
            codes = arrays.pop("codes")
            codes._companions, codes._lent_version = arrays, version_of(codes)
            self._lent = weakref.ref(codes)
        return {"codes": codes, **codes._companions}

    @property
    def nbytes(self) -> int:
        """Of the codes, scales and offsets, or else of the floats."""
        if "floats" in self.tensors:
            return self.tensors["floats"].nbytes
        return sum(array.nbytes for array in self.layout.empty("meta")._arrays().values())
