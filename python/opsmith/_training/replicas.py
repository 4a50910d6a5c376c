"""Keeps fused tables the same on all the ranks of a `DistributedDataParallel` model."""

import functools
import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from opsmith import _torch_private
from opsmith._training.backward_pass import BackwardPass
from opsmith._training.gradient import Part, RowGradients, sum_rows
from opsmith._training.shared_admission import SharedAdmissions
from opsmith._training.weight import trainer_of

_numbers = itertools.count()

_AVERAGING_HOOKS = (
    default_hooks.allreduce_hook,
    default_hooks.fp16_compress_hook,
    default_hooks.bf16_compress_hook,
    powerSGD_hook.powerSGD_hook,
    powerSGD_hook.batched_powerSGD_hook,
)
"""These give the mean or approximate it, so tables that take the exact one train as was meant."""


class Replicas:
    """The fused modules of one model. It is a forward pre-hook of the wrapper, which owns it."""

    def __init__(self, modules: list[Any]) -> None:
        self._modules = modules
        self._group: Any = None
        self._watches_parameters = False
        self.number = -1
        self.synchronizes = True
        """False for a forward pass under `no_sync()`, and for one that goes round the wrapper."""
        self.awaits_backward = False
        """Whether the wrapper has been called since the last backward pass."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Replicas, (self._modules,)

    @property
    def size(self) -> int:
        return distributed.get_world_size(self._group)

    def trainers(self) -> list[Any]:
        return [module._trainer for module in self._modules]

    def attach(self, ddp: DistributedDataParallel) -> None:
        self._group, self.number = ddp.process_group, next(_numbers)
        dynamic = list(filter(_is_dynamic, self._modules))
        # The group alone is bound, because a cycle through this object would keep the tables.
        self.admissions = SharedAdmissions(dynamic, functools.partial(_gather, self._group))
        for trainer in self.trainers():
            trainer.replicas = self

    def before_forward(self, ddp: DistributedDataParallel, _: Any) -> None:
        if self._group is None:  # The wrapper is a copy, or was unpickled.
            self.attach(ddp)
        if not torch.is_grad_enabled():
            return
        _refuse_joining(ddp)
        for hook in _torch_private.communication_hooks(ddp):
            if hook not in _AVERAGING_HOOKS:
                raise RuntimeError(
                    "embedding tables: the gradients of fused tables are always averaged, "
                    f"and do not pass through the communication hook {hook!r}. Use one of "
                    "PyTorch's hooks that average, or build the tables without an optimizer."
                )
        self.synchronizes, self.awaits_backward = ddp.require_backward_grad_sync, True
        if (ddp.find_unused_parameters or ddp.static_graph) and not self._watches_parameters:
            # A rank that skips the tables must still receive the others' gradients.
            self._watches_parameters = True
            hook = functools.partial(_take_part, weakref.ref(self))
            for parameter in ddp.module.parameters():
                if parameter.requires_grad:
                    parameter.register_post_accumulate_grad_hook(hook)

    def after_forward(self, ddp: DistributedDataParallel, *_: Any) -> None:
        if ddp.find_unused_parameters or ddp.static_graph:
            self.admissions.finish_forward()

    def before_lookup(self) -> None:
        # Checkpointing repeats a lookup during the backward pass, which is no new forward pass.
        if not self.awaits_backward and _torch_private.current_backward_pass() < 0:
            self.synchronizes = False

    def copy_from_first_rank(self) -> None:
        """Does once for the tables and their state what the wrapper does for other parameters."""
        states: list[dict[str, Tensor]] = [
            module.state_dict() if _is_dynamic(module) else {} for module in self._modules
        ]
        tensors = [
            tensor.detach()
            for module in self._modules
            if not _is_dynamic(module)
            for tensor in (*module.weights.values(), *module.buffers())
        ]
        layout: list[Any] = [f"a tensor of {list(t.shape), t.dtype}" for t in tensors]
        for module in filter(_is_dynamic, self._modules):
            layout += [*module._settings().items(), module.features]
        layouts: list[Any] = [None] * self.size
        distributed.all_gather_object(layouts, layout, self._group)
        for rank, other in enumerate(layouts):
            for first, theirs in itertools.zip_longest(layouts[0], other):
                if theirs != first:
                    raise RuntimeError(
                        "embedding tables: every rank needs the same tables and optimizer, "
                        f"but rank 0 has {first} where rank {rank} has {theirs}"
                    )
        # Dynamic tables may differ in size, so the others first make room for rank 0's.
        shapes = [{key: tensor.shape for key, tensor in state.items()} for state in states]
        distributed.broadcast_object_list(shapes, group=self._group, group_src=0)
        for state, wanted in zip(states, shapes, strict=True):
            state.update(
                {k: t.new_empty(wanted[k]) for k, t in state.items() if t.shape != wanted[k]}
            )
            tensors += state.values()
        device = self.trainers()[0].weights[0].device
        for tensor in tensors:
            sent = tensor.to(device).contiguous()
            distributed.broadcast(sent, group=self._group, group_src=0)
            if sent is not tensor:
                tensor.copy_(sent)
        for module, state in zip(self._modules, states, strict=True):
            if state:
                module.load_state_dict(state)

    def average(self, parts: Sequence[Part], weights: Sequence[Tensor]) -> list[Part]:
        """The mean of all ranks' gradients, as the same parts on every rank."""
        own = sum_rows(parts, weights)
        headers = _gather(self._group, own.rows.new_tensor([bool(parts), *own.counts]))
        if not any(header[0] for header in headers):
            return []
        counts = [header[1:].tolist() for header in headers]
        widths = [weight.size(1) for weight in weights]

        # A message is the rows, as pairs of words, and then their gradients. All are padded to the
        # longest, since a gather takes tensors of one size.
        starts = [2 * sum(each) for each in counts]
        ends = [n + sum(map(operator.mul, c, widths)) for n, c in zip(starts, counts, strict=True)]
        message = own.values.new_empty(max(ends))
        start, end = 2 * len(own.rows), 2 * len(own.rows) + len(own.values)
        message[:start].view(torch.int64).copy_(own.rows)
        torch.div(own.values, self.size, out=message[start:end])
        message[end:] = 0
        return [
            RowGradients(words[:start].view(torch.int64), words[start:end], each).part()
            for words, start, end, each in zip(
                _gather(self._group, message), starts, ends, counts, strict=True
            )
        ]


def _gather(group: Any, tensor: Tensor) -> list[Tensor]:
    gathered = [torch.empty_like(tensor) for _ in range(distributed.get_world_size(group))]
    distributed.all_gather(gathered, tensor, group)
    return gathered


def _refuse_joining(ddp: DistributedDataParallel, *_: Any) -> None:
    if _torch_private.is_joining(ddp):
        raise RuntimeError(
            "embedding tables: a rank that has joined cannot take part in the exchange "
            "of fused tables' gradients. Give every rank as many batches, which may be empty, "
            "or pass throw_on_early_termination=True."
        )


def _is_dynamic(module: Any) -> bool:
    return module._trainer.shapes is not module._trainer.weights


def _check_shards(module: Any, ddp: DistributedDataParallel) -> None:
    ranks = map(distributed.get_process_group_ranks, (module._shards.group, ddp.process_group))
    if (own := sorted(next(ranks))) != (wrapped := sorted(next(ranks))):
        raise RuntimeError(
            f"DynamicEmbedding: it is sharded over ranks {own}, but the model is replicated over "
            f"{wrapped}. Its shards would have copies that nothing keeps equal."
        )


def _take_part(replicas: "weakref.ref[Replicas]", _: Tensor) -> None:
    if (alive := replicas()) is not None and distributed.is_initialized():
        BackwardPass.current().replicas.add(alive)


def _take_over_tables(parent: torch.nn.Module, name: str, model: torch.nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or name != "module" or model is None:
        return
    names: dict[int, list[str]] = {}
    for path, tensor in itertools.chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    ):
        # The wrapper spells a parameter of the root module with a leading dot.
        names.setdefault(id(tensor), []).extend([path, f".{path}"])
    ignored = parent.parameters_to_ignore
    modules: list[Any] = [
        module
        for module in model.modules()
        if (trainer := vars(module).get("_trainer")) is not None
        # Tables that the program tells the wrapper to ignore are meant to be local.
        and any(ignored.isdisjoint(names[id(weight)]) for weight in trainer.weights)
    ]
    shared = {id(weight) for module in modules for weight in module._trainer.weights}
    for weight in model.parameters():
        is_stray = trainer_of(weight) is not None and id(weight) not in shared
        if is_stray and weight.requires_grad and ignored.isdisjoint(names[id(weight)]):
            raise RuntimeError(
                "embedding tables: a fused table is being replicated without its module, as "
                "replicate() does, so its ranks would drift apart. Wrap a model that contains the "
                "module in DistributedDataParallel."
            )
    for module in modules:
        # The anchor stays, because the wrapper refuses a model that leaves it no parameter.
        for tensor in itertools.chain(module.parameters(), module.buffers()):
            if tensor is not module._anchor:
                ignored.update(names[id(tensor)])
    for module in [module for module in modules if getattr(module, "_shards", None)]:
        _check_shards(module, parent)
        parent.register_forward_pre_hook(_refuse_joining)
        modules.remove(module)
    if not modules:
        return
    replicas = Replicas(modules)
    replicas.attach(parent)
    replicas.copy_from_first_rank()
    parent.register_forward_pre_hook(replicas.before_forward)
    if any(map(_is_dynamic, modules)):
        parent.register_forward_hook(replicas.after_forward)


@functools.cache
def watch_wrappers() -> None:
    """From now on, a new `DistributedDataParallel` leaves the fused tables in its model to us.

    Its constructor assigns `self.module` before it decides which tensors to bucket and broadcast.
    """
    torch.nn.modules.module.register_module_module_registration_hook(_take_over_tables)
