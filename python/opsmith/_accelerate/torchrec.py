"""TorchRec's dense layers, on our kernels.

Each `forward` has the annotations of TorchRec's, which torch.fx copies and TorchScript then reads.
"""

# mypy: disable-error-code="no-any-return"

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchrec.models import dlrm
from torchrec.modules import crossnet, mlp
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from opsmith import _torch_private as private
from opsmith._accelerate.faster import Faster, are_ours, dtype_of_products
from opsmith._accelerate.layers import activated, linear
from opsmith._interaction import dot_interaction
from opsmith._ops.library import direct, ops

_cross_layer = direct(ops.cross_layer.default)


class Perceptron(Faster, mlp.Perceptron):  # type: ignore[misc]
    def forward(self, input: Tensor) -> Tensor:
        out = activated(self._linear, self._activation_fn, input)
        return super().forward(input) if out is None else out


def _in_place(arch: Any, pooled: Any) -> tuple[Tensor, list[int]] | None:
    """The pooled embeddings as [samples, features, width], where they lie, and the place of each of
    the model's features among them, if that is another. Sharding orders them by rank."""
    values = pooled.values()
    if not are_ours(values) or values.dim() != 2 or pooled.key_dim() != 1:
        return None
    places = {key: place for place, key in enumerate(pooled.keys())}
    order = [places.get(name, -1) for name in arch.sparse_feature_names]
    if sorted(order) != list(range(arch.F)) or list(pooled.length_per_key()) != [arch.D] * arch.F:
        return None
    return values.unflatten(1, (arch.F, arch.D)), [] if order == sorted(order) else order


def _joined(arch: Any, pooled: Any) -> Tensor:
    found = _in_place(arch, pooled)
    if found is not None and not found[1]:
        return found[0]
    by_name = pooled.to_dict()
    parts = [by_name[name] for name in arch.sparse_feature_names]
    return torch.cat(parts, dim=1).reshape(-1, arch.F, arch.D)


class SparseArch(Faster, dlrm.SparseArch):  # type: ignore[misc]
    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        return _joined(self, self.embedding_bag_collection(features))


def _fit(arch: Any, dense: Any, sparse: Any) -> bool:
    if not are_ours(dense, sparse) or dense.dim() != 2 or arch.F <= 0:
        return False
    return bool(sparse.shape == (dense.size(0), arch.F, dense.size(1)))


class InteractionArch(Faster, dlrm.InteractionArch):  # type: ignore[misc]
    def forward(self, dense_features: Tensor, sparse_features: Tensor) -> Tensor:
        if _fit(self, dense_features, sparse_features):
            return dot_interaction(dense_features, sparse_features)
        return super().forward(dense_features, sparse_features)


class DLRM(Faster, dlrm.DLRM):  # type: ignore[misc]
    """It hands the interaction the pooled embeddings in whatever order they come."""

    def forward(self, dense_features: Tensor, sparse_features: KeyedJaggedTensor) -> Tensor:
        sparse_arch, inter_arch = self.sparse_arch, self.inter_arch
        if not (
            are_ours(dense_features)
            and (type(sparse_arch), type(inter_arch)) == (SparseArch, InteractionArch)
            and private.only_forwards(sparse_arch)
            and private.only_forwards(inter_arch)
        ):
            return super().forward(dense_features, sparse_features)
        dense = self.dense_arch(dense_features)
        pooled = sparse_arch.embedding_bag_collection(sparse_features)
        found = _in_place(sparse_arch, pooled)
        if found is not None and _fit(inter_arch, dense, found[0]):
            return self.over_arch(dot_interaction(dense, found[0], order=found[1]))
        return self.over_arch(inter_arch(dense, _joined(sparse_arch, pooled)))


def _dtype_of_cross(network: Any, x: Any) -> torch.dtype | None:
    """The dtype of a cross network's result, or None if the call is better left to PyTorch."""
    if not are_ours(x):
        return None
    weights = [*network.bias]
    for name in ("kernels", "W_kernels", "V_kernels", "U_kernels", "C_kernels"):
        weights += getattr(network, name, ())
    if not weights or not are_ours(*weights) or x.dim() != 2 or x.size(1) != len(weights[0]):
        return None
    products = dtype_of_products(x, *weights)
    if products is None:
        return None
    return torch.promote_types(torch.promote_types(products, x.dtype), weights[0].dtype)


class CrossNet(Faster, crossnet.CrossNet):  # type: ignore[misc]
    def forward(self, input: Tensor) -> Tensor:
        if (dtype := _dtype_of_cross(self, input)) is None:
            return super().forward(input)
        x = first = input.to(dtype)
        for weight, bias in zip(self.kernels, self.bias, strict=True):
            x = _cross_layer(first, x, None, weight, bias.flatten())[0]
        return x


class LowRankCrossNet(Faster, crossnet.LowRankCrossNet):  # type: ignore[misc]
    def forward(self, input: Tensor) -> Tensor:
        if (dtype := _dtype_of_cross(self, input)) is None:
            return super().forward(input)
        x = first = input.to(dtype)
        for down, up, bias in zip(self.V_kernels, self.W_kernels, self.bias, strict=True):
            x = _cross_layer(first, x, down, up, bias)[0]
        return x


def _product(x: Tensor, weight: Tensor) -> Tensor:
    out = linear(x, weight)
    return functional.linear(x, weight) if out is None else out


# In the next two, TorchRec makes each sample a matrix of one column, which is slow to multiply.


class VectorCrossNet(Faster, crossnet.VectorCrossNet):  # type: ignore[misc]
    def forward(self, input: Tensor) -> Tensor:
        if _dtype_of_cross(self, input) is None:
            return super().forward(input)
        x = input
        for weight, bias in zip(self.kernels, self.bias, strict=True):
            x = torch.addcmul(x + bias.T, input, _product(x, weight.T))
        return x


class LowRankMixtureCrossNet(Faster, crossnet.LowRankMixtureCrossNet):  # type: ignore[misc]
    def forward(self, input: Tensor) -> Tensor:
        if _dtype_of_cross(self, input) is None:
            return super().forward(input)

        def activate(hidden: Tensor) -> Any:
            return self._activation(hidden[:, :, None])[:, :, 0]

        x = input
        layers = zip(self.V_kernels, self.C_kernels, self.U_kernels, self.bias, strict=True)
        for downs, middles, ups, bias in layers:
            hidden = [
                activate(_product(activate(_product(x, down)), middle))
                for down, middle in zip(downs, middles, strict=True)
            ]
            if self.gates is not None:
                shares = torch.cat([gate(x) for gate in self.gates], 1).softmax(1)
                hidden = [each * shares[:, e, None] for e, each in enumerate(hidden)]
            # The shares add up to one, so the experts' last products are one, with one bias.
            mixed = _product(torch.cat(hidden, 1), ups.transpose(0, 1).flatten(1))
            crossed = torch.addcmul(x, input, mixed + bias.T)
            # Under autocast, TorchRec's weighing of several experts is a product, and so narrow.
            x = crossed if self.gates is None else crossed.to(torch.result_type(x, mixed))
        return x
