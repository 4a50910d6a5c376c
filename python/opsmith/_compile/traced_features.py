"""A `KeyedJaggedTensor` that can be traced without reading its values.

How many ids one key has depends on the lengths. So the trace gets each key's ids as an input of its
own, with a size of its own, and the program finds those sizes by adding up the lengths.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor

from opsmith import _torch_private as private
from opsmith._compile import keyed


class TracedFeatures(KeyedJaggedTensor):  # type: ignore[misc]
    """`arrays` are the program's inputs. `hidden` has a vector as long as the batch, and then each
    key's part of the ids and of the weights, unless there is only one key."""

    def __init__(self, keys: Sequence[str], arrays: list[Any], hidden: list[Any]) -> None:
        self.arrays, self.hidden = arrays, hidden
        values, lengths, weights = (*arrays[:2], arrays[2] if len(arrays) > 2 else None)
        # Export also fills it with things that are not tensors, to describe those.
        if not all(isinstance(x, Tensor) for x in (*arrays, *hidden)):
            self._keys = list(keys)
            return
        count, stride = len(keys), hidden[0].size(0)
        self._ids = hidden[1 : 1 + count] or [values]
        self._factors: list[Any] = hidden[1 + count :] or [weights] * count
        private.assume(lengths.size(0) == count * stride)
        if weights is not None:
            for ids, factors in zip([values, *self._ids], [weights, *self._factors], strict=True):
                private.assume(ids.size(0) == factors.size(0))
        counts = [ids.size(0) for ids in self._ids]
        super().__init__(list(keys), values, weights, lengths, None, stride, length_per_key=counts)

    @classmethod
    def of(cls, features: Any) -> "TracedFeatures":
        keyed.refuse_variable_batches("a KeyedJaggedTensor", features)
        keys, values, weights = features.keys(), features.values(), features.weights_or_none()
        if not keys or values.dim() != 1:
            raise ValueError("a KeyedJaggedTensor must have a key, and a vector of ids")
        arrays = [values, features.lengths().flatten(), *([] if weights is None else [weights])]
        hidden = [torch.empty(features.stride())]
        for array in arrays[::2] if len(keys) > 1 else ():
            hidden += [part.clone() for part in array.split(features.length_per_key())]
        return cls(keys, arrays, hidden)

    @classmethod
    def joined(cls, keys: list[str], parts: Sequence[Any]) -> "TracedFeatures":
        ids, lengths = [part.values() for part in parts], [part.lengths() for part in parts]
        factors = [x for part in parts if (x := part.weights_or_none()) is not None]
        for own in lengths:
            private.assume(own.size(0) == lengths[0].size(0))
        arrays = [torch.cat(each) for each in (ids, lengths, factors) if each]
        return cls(keys, arrays, [lengths[0], *ids, *factors])

    def description(self) -> Any:
        return keyed.described(self._keys, self._values, self._lengths, self._weights)

    def _init_pt2_checks(self) -> None:
        """TorchRec's own would rule out a batch of one, and one without ids."""

    def __getitem__(self, key: str) -> JaggedTensor:
        place, stride = self._key_indices()[key], self.stride()
        lengths = self.lengths().narrow(0, place * stride, stride)
        return JaggedTensor(self._ids[place], self._factors[place], lengths)

    def to_dict(self, compute_offsets: bool = True) -> dict[str, JaggedTensor]:
        return {key: self[key] for key in self._keys}

    def permute(self, indices: list[int], indices_tensor: Tensor | None = None) -> Any:
        keys = [self._keys[index] for index in indices]
        return self.joined(keys, [self[key] for key in keys])

    def split(self, segments: list[int]) -> list[Any]:
        bounds = itertools.pairwise([0, *itertools.accumulate(segments)])
        nothing = KeyedJaggedTensor([], self._values[:0], lengths=self._lengths[:0])
        return [self.permute([*range(a, b)]) if a < b else nothing for a, b in bounds]


def _taken_apart(features: TracedFeatures) -> tuple[list[Any], Any]:
    return [*features.arrays, *features.hidden], (tuple(features._keys), len(features.arrays))


def _put_together(members: Any, context: Any) -> TracedFeatures:
    (keys, count), members = context, list(members)
    return TracedFeatures(keys, members[:count], members[count:])


private.register_container(TracedFeatures, _taken_apart, _put_together)
