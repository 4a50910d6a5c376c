"""Lifts what FBGEMM's training module refuses on the CPU only for want of kernels."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from opsmith.fbgemm import _evictions

# By their names in FBGEMM's OptimType. All but the last count their steps and have two moments.
_OPTIMIZERS = ("ADAM", "PARTIAL_ROWWISE_ADAM", "LAMB", "PARTIAL_ROWWISE_LAMB", "LARS_SGD")


@contextlib.contextmanager
def patched() -> Iterator[None]:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    module_class = tbe.SplitTableBatchedEmbeddingBagsCodegen
    stock_init, stock_state = module_class.__init__, module_class.get_optimizer_state
    signature = inspect.signature(stock_init)
    *with_moments, lars = (tbe.OptimType[name] for name in _OPTIMIZERS)

    @functools.wraps(stock_init)
    def init(self: Any, *arguments: Any, **keywords: Any) -> None:
        # TorchRec may have been imported after the plug-in was enabled.
        mend_torchrec()
        # apply_optimizer_in_backward hands on torch.optim.Adam's own spelling.
        if keywords.get("optimizer") in with_moments and "betas" in keywords:
            keywords["beta1"], keywords["beta2"] = keywords.pop("betas")
        given = signature.bind(self, *arguments, **keywords).arguments
        on_cpu = any(spec[3] == tbe.ComputeDevice.CPU for spec in given["embedding_specs"])
        if on_cpu and given.get("optimizer") in (*with_moments, lars):
            _build_from_adagrad(tbe, stock_init, given)
        else:
            stock_init(self, *arguments, **keywords)
        if on_cpu and self._used_rowwise_adagrad_with_global_weight_decay:
            # The module hands the operator only its device buffer.
            self.prev_iter_dev = self.prev_iter_host
            self.register_forward_pre_hook(_follow_loaded_step)

    @functools.wraps(stock_state)
    def get_optimizer_state(self: Any) -> list[dict[str, torch.Tensor]]:
        if self.use_cpu and self.optimizer == lars:
            return [{"momentum_buffer": state} for (state,) in self.split_optimizer_states()]
        states: list[dict[str, torch.Tensor]] = stock_state(self)
        if self.use_cpu and self.optimizer in with_moments:
            # TorchRec checkpoints these. Without the step, bias correction would start again.
            return [{**state, "iter": self.iter} for state in states]
        return states

    with _evictions.patched(module_class) as mend_torchrec:
        module_class.__init__, module_class.get_optimizer_state = init, get_optimizer_state
        try:
            yield
        finally:
            module_class.__init__, module_class.get_optimizer_state = stock_init, stock_state


def _build_from_adagrad(tbe: Any, stock_init: Any, given: dict[str, Any]) -> None:
    """Builds the module for Adagrad, whose state serves as the first moment, and adds the rest."""
    module, optimizer = given["self"], given["optimizer"]
    extra = given.get("extra_optimizer_config") or tbe.UserEnabledConfigDefinition()
    corrects_by_row = extra.use_rowwise_bias_correction and optimizer == tbe.OptimType.ADAM
    changes: dict[str, Any] = {"optimizer": tbe.OptimType.EXACT_ADAGRAD}
    if corrects_by_row:
        changes["extra_optimizer_config"] = dataclasses.replace(
            extra, use_rowwise_bias_correction=False
        )
    first_dtype = torch.float32
    if optimizer == tbe.OptimType.PARTIAL_ROWWISE_ADAM:
        # The second moment is one number for each row, and always stays float32.
        dtypes = given.pop("optimizer_state_dtypes", None) or {}
        first_dtype = dtypes.get("momentum1", tbe.SparseType.FP32).as_dtype()
    buffers = dict(given.get("preallocated_host_buffers") or {})
    own = {
        prefix: buffers.pop(prefix, None)
        for prefix in (
            ["momentum2"] if first_dtype == torch.float32 else ["momentum1", "momentum2"]
        )
    }
    if any(buffer is not None for buffer in own.values()):
        changes["preallocated_host_buffers"] = buffers
    stock_init(**{**given, **changes})

    def add_state(prefix: str, rowwise: bool, dtype: torch.dtype = torch.float32) -> None:
        for suffix in ("dev", "host", "uvm", "placements", "offsets"):
            delattr(module, f"{prefix}_{suffix}")
        split = tbe.construct_split_state(given["embedding_specs"], rowwise, cacheable=False)
        # Older releases have no such keyword.
        buffer = {} if own.get(prefix) is None else {"preallocated_host_buffer": own[prefix]}
        module._apply_split(split, prefix, dtype, **buffer)

    module.optimizer = optimizer
    if optimizer == tbe.OptimType.LARS_SGD:
        return
    if first_dtype != torch.float32:
        add_state("momentum1", rowwise=False, dtype=first_dtype)
    add_state("momentum2", rowwise="ROWWISE" in optimizer.name)
    if corrects_by_row:
        add_state("row_counter", rowwise=True)
        module.use_rowwise_bias_correction = True
        module.optimizer_args = module.optimizer_args._replace(use_rowwise_bias_correction=True)
    module.register_buffer("iter", module.iter, persistent=True)
    module.register_forward_pre_hook(_follow_loaded_step)


def _follow_loaded_step(module: Any, _: Any) -> None:
    # The module counts in iter_cpu, and reads the checkpointed iter only before its first step.
    module.iter_cpu.copy_(module.iter)
