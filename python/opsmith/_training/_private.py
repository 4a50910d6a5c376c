from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import Node

_C: Any = torch._C
current_backward_pass: Callable[[], int] = _C._current_graph_task_id
current_backward_node: Callable[[], Node | None] = _C._current_autograd_node
"""The node whose backward this thread is running."""
after_backward_pass: Callable[[Callable[[], None]], None] = (
    torch.autograd.Variable._execution_engine.queue_callback
)
"""Calls a function when the running pass ends, or drops it if the pass fails."""


def use_of_gradient(accumulator: Node) -> str:
    """What the running pass does with a leaf's gradient: "accumulated", "returned" or "unused"."""
    try:
        return "accumulated" if _C._will_engine_execute_node(accumulator) else "unused"
    except RuntimeError:  # PyTorch refuses to answer for the inputs of autograd.grad.
        return "returned"


def is_joining(ddp: torch.nn.parallel.DistributedDataParallel) -> bool:
    """Whether a rank that has run out of inputs may be standing in for it, under `ddp.join()`."""
    return bool(ddp._join_config.enable and not ddp._join_config.throw_on_early_termination)
