"""Under each of PyTorch's tools, every operator gives the right derivative or raises."""

import contextlib
import re

import pytest
import torch
from torch.utils._pytree import tree_map_only

from opsmith._ops.library import direct
from support import derivatives
from support.calls import (
    assert_same,
    changed,
    each_writer,
    effects,
    is_float,
    keys_of,
    outcome,
    private_ones_too,
    results_of,
    sample,
    tensors_in,
    written_by,
)
from support.samples import copy_of

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")

# What must not raise. The others may, and are checked only if they do not.
BOTH_MODES = re.compile(
    r"gemm(_plain)?|fft|permute_(\dD\w+|pooled_embs)|keyed_\w+|dropout|"
    r"jagged_to\w+|dense_to_jagged|(group|batch)_index_select_dim0|permute_multi\w+|regroup\w+|"
    r"jagged_\w*(output|mul|bmm|softmax|select)|batched_dense_vec_jagged_2d_mul"
)


def as_function_of(call, key):
    """The call as a function of the first float tensor of one argument, and that tensor."""
    x = next(t for t in tensors_in(call.arguments[key]) if is_float(t) and t.numel())

    def function(given):
        arguments = copy_of(call.arguments)
        arguments[key] = tree_map_only(
            torch.Tensor, lambda t: given.clone() if t is x else t.clone(), call.arguments[key]
        )
        return [t for t in results_of(call, arguments) if is_float(t)]

    return function, x


@private_ones_too
def test_derivatives_are_right_or_refused(name):
    call = sample(name)
    for key in keys_of(call, is_float):
        refused = derivatives.refusing_tools(*as_function_of(call, key))
        if BOTH_MODES.fullmatch(name):
            assert not refused & {"backward", "checkpoint", "dual", "grad", "jvp"}, key
        elif "backward" in refused and name != "embedding_lookup":
            function, x = as_function_of(call, key)
            # Inference needs no torch.no_grad(): only the backward pass is refused.
            results = function(x.clone().requires_grad_())
            assert_same(results, function(x))
            with pytest.raises(RuntimeError, match=f"{name}: this operator has no gradient for"):
                sum(t.sum().abs() for t in results).backward()


@private_ones_too
def test_autocast_changes_nothing(name):
    expected = outcome(sample(name))
    with torch.autocast("cpu"):
        torch.testing.assert_close(outcome(sample(name)), expected, rtol=0, atol=0)


def test_every_writer_tells_autograd_whether_or_not_it_has_a_sample():
    for name in torch.ops.opsmith._call_counts()[0]:
        operator = getattr(torch.ops.opsmith, name).default
        tells = operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.ADInplaceOrView)
        assert tells == operator._schema.is_mutable, name


@each_writer
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("way", ["dispatched", "direct"])
def test_writes_advance_the_versions_of_their_destinations_only(name, mode, way):
    call = sample(name)
    arguments = copy_of(call.arguments)
    versions = {key: [t._version for t in tensors_in(v)] for key, v in arguments.items()}
    with mode():
        if way == "direct":
            direct(call.operator)(*arguments.values())
        else:
            call.operator(**arguments)
    for key in arguments.keys() - {"handle"}:
        for t, before in zip(tensors_in(arguments[key]), versions[key], strict=True):
            # The sample has nothing for the bounds check to repair.
            written = key in written_by(call) and name != "bounds_check_indices"
            assert (t._version > before) == written, key


@each_writer
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_inference_tensors_are_written(name, mode):
    call = sample(name)
    with torch.inference_mode():
        arguments = copy_of(call.arguments)
    with mode():
        assert_same(effects(call.operator, arguments), outcome(call))


@each_writer
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t[...]], ids=["itself", "a view"])
def test_a_leaf_that_requires_a_gradient_is_written_only_without_one(name, view):
    call = sample(name)
    for key in set(written_by(call)) & set(keys_of(call, is_float)):
        arguments = changed(call, key, lambda t: view(t.requires_grad_()))
        with pytest.raises(RuntimeError, match=f"{name}: {key} can be written only under"):
            call.operator(**arguments)
        assert_same(tensors_in(arguments), tensors_in(call.arguments))
        with torch.no_grad():
            arguments = changed(call, key, lambda t: view(t.requires_grad_()))
            assert_same(effects(call.operator, arguments), outcome(call))
