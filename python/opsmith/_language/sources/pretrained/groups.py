"""What GPTQ and AWQ share: a scale and a zero for each output and group of inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from opsmith._language.sources.stored import Stored
from opsmith._language.weights import Coding, Weight

_SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class GroupedLayer:
    """A weight is `(code - zero) * scale`. Codes and zeros are packed into 32-bit words."""

    codes: Stored
    zeros: Stored
    """[groups, outputs], packed along the outputs."""
    scales: Stored
    """[groups, outputs]."""

    @classmethod
    def find(cls, key: str, tensors: Mapping[str, Stored]) -> "GroupedLayer | None":
        layer = key.removesuffix(".weight")
        if layer == key or f"{layer}.qweight" not in tensors:
            return None
        names = [f"{layer}.{part}" for part in ("qweight", "qzeros", "scales")]
        for name in names:
            if name not in tensors:
                raise ValueError(f"the tensor {name} is missing")
            if len(shape := tensors[name].shape) != 2 or 0 in shape:
                raise ValueError(f"{name} must be a matrix, got shape {list(shape)}")
        return cls(*(tensors[name] for name in names))

    @property
    def outputs(self) -> int:
        return self.scales.shape[1]

    def group_size(self, inputs: int, stated: int) -> int:
        """The config's size if it fits the scales, since single layers can have another."""
        groups = self.scales.shape[0]
        if stated > 0 and -(-inputs // stated) == groups:
            return stated
        if inputs % groups:
            raise ValueError(
                f"{self.scales.name} has {groups} groups, which do not fit {inputs} inputs with a "
                f"group_size of {stated}"
            )
        return inputs // groups

    def weight(
        self,
        inputs: int,
        bits: int,
        group_size: int,
        read_codes: Callable[[], Tensor],
        unpack_zeros: Callable[[Tensor], Tensor],
        symmetric: bool,
        column_order: Tensor | None = None,
    ) -> Weight:
        """`read_codes` gives uint8 codes if they have 8 bits, and otherwise uint4."""
        groups = self.scales.shape[0]
        self.scales.require(_SCALE_DTYPES, (groups, self.outputs))
        self.zeros.require((torch.int32,), (groups, self.outputs * bits // 32))
        # Kernels use the stored zeros whatever the config says, so these have the last word.
        middle = 2 ** (bits - 1)
        offsets = not (symmetric and bool((unpack_zeros(self.zeros.read()) == middle).all()))

        def read() -> list[Tensor]:
            arrays = [read_codes(), self.scales.read().T]
            if offsets:
                arrays.append(-unpack_zeros(self.zeros.read()).to(self.scales.dtype).T)
            return arrays

        coding = Coding(
            "uint8" if bits == 8 else "uint4",
            block_columns=group_size if groups > 1 else 0,
            scale_dtype=self.scales.dtype,
            offsets=offsets,
            zero_point=0 if offsets else middle,
        )
        return Weight((self.outputs, inputs), coding, read, column_order)
