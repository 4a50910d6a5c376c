"""Lifts what FBGEMM's training module refuses on the CPU only for want of kernels."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def patched() -> Iterator[None]:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    module_class = tbe.SplitTableBatchedEmbeddingBagsCodegen
    stock_init, stock_state = module_class.__init__, module_class.get_optimizer_state
    signature = inspect.signature(stock_init)

    @functools.wraps(stock_init)
    def init(self: Any, *arguments: Any, **keywords: Any) -> None:
        # apply_optimizer_in_backward hands on torch.optim.Adam's own spelling.
        if keywords.get("optimizer") == tbe.OptimType.ADAM and "betas" in keywords:
            keywords["beta1"], keywords["beta2"] = keywords.pop("betas")
        given = signature.bind(self, *arguments, **keywords).arguments
        on_cpu = any(spec[3] == tbe.ComputeDevice.CPU for spec in given["embedding_specs"])
        if on_cpu and given.get("optimizer") == tbe.OptimType.ADAM:
            _build_adam(tbe, stock_init, given)
        else:
            stock_init(self, *arguments, **keywords)
        if on_cpu and self._used_rowwise_adagrad_with_global_weight_decay:
            # The module hands the operator only its device buffer.
            self.prev_iter_dev = self.prev_iter_host
            self.register_forward_pre_hook(_follow_loaded_step)

    @functools.wraps(stock_state)
    def get_optimizer_state(self: Any) -> list[dict[str, torch.Tensor]]:
        states: list[dict[str, torch.Tensor]] = stock_state(self)
        if self.use_cpu and self.optimizer == tbe.OptimType.ADAM:
            # TorchRec checkpoints these. Without the step, bias correction would start again.
            return [{**state, "iter": self.iter} for state in states]
        return states

    module_class.__init__, module_class.get_optimizer_state = init, get_optimizer_state
    try:
        yield
    finally:
        module_class.__init__, module_class.get_optimizer_state = stock_init, stock_state


def _build_adam(tbe: Any, stock_init: Any, given: dict[str, Any]) -> None:
    """Builds the module for Adagrad, whose state is Adam's first moment, and adds the rest."""
    module = given["self"]
    extra = given.get("extra_optimizer_config") or tbe.UserEnabledConfigDefinition()
    changes = {
        "optimizer": tbe.OptimType.EXACT_ADAGRAD,
        "extra_optimizer_config": dataclasses.replace(extra, use_rowwise_bias_correction=False),
    }
    buffers = dict(given.get("preallocated_host_buffers") or {})
    second_moment = buffers.pop("momentum2", None)
    if second_moment is not None:
        changes["preallocated_host_buffers"] = buffers
    stock_init(**{**given, **changes})

    def add_state(prefix: str, rowwise: bool, buffer: torch.Tensor | None = None) -> None:
        for suffix in ("dev", "host", "uvm", "placements", "offsets"):
            delattr(module, f"{prefix}_{suffix}")
        split = tbe.construct_split_state(given["embedding_specs"], rowwise, cacheable=False)
        module._apply_split(split, prefix, torch.float32, preallocated_host_buffer=buffer)

    module.optimizer = tbe.OptimType.ADAM
    add_state("momentum2", rowwise=False, buffer=second_moment)
    if extra.use_rowwise_bias_correction:
        add_state("row_counter", rowwise=True)
        module.use_rowwise_bias_correction = True
        module.optimizer_args = module.optimizer_args._replace(use_rowwise_bias_correction=True)
    module.register_buffer("iter", module.iter, persistent=True)
    module.register_forward_pre_hook(_follow_loaded_step)


def _follow_loaded_step(module: Any, _: Any) -> None:
    # The module counts in iter_cpu, and reads the checkpointed iter only before its first step.
    module.iter_cpu.copy_(module.iter)
