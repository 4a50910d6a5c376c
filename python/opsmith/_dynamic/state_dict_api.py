"""Lets `get_model_state_dict` and `set_model_state_dict` see the rows of dynamic tables.

They follow a model's parameters and buffers, and those rows are neither.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import distributed

from opsmith import _torch_private

Names = Callable[..., set[str]]


@functools.cache
def watch(module_class: type, table_class: type) -> None:
    def prefixes(model: torch.nn.Module) -> Iterator[tuple[Any, str, str]]:
        """Each dynamic module, and its keys' prefix with and without the model's wrappers."""
        for path, module in model.named_modules():
            if isinstance(module, module_class):
                key = f"{path}.step".removeprefix(".")
                plain = _torch_private.key_without_wrappers(model, key)
                # A checkpoint wrapper takes its own name out of the keys, and puts it back.
                yield module, key[:-4].replace("_checkpoint_wrapped_module.", ""), plain[:-4]

    def name(stock: Names, model: torch.nn.Module, key: str, *rest: Any, **more: Any) -> set[str]:
        try:
            return stock(model, key, *rest, **more)
        except AttributeError as error:
            if not isinstance(error.obj, table_class):
                raise
        table, _, field = key.rpartition(".")
        return {f"{found}.{field}" for found in stock(model, table, *rest, **more)}

    def get(stock: Any, model: torch.nn.Module, options: Any) -> Any:
        state = stock(model, options)
        for module, _, prefix in prefixes(model) if options.full_state_dict else ():
            shards = module._shards.gather(module.state_dict()) if module._shards else []
            for shard in shards if f"{prefix}step" in state else ():
                state.update({prefix + key: tensor for key, tensor in shard.items()})
        return state

    def load(stock: Any, model: torch.nn.Module, state: dict[str, Any], options: Any) -> Any:
        for module, wrapped, plain in prefixes(model) if options.handle_model else ():
            starts = tuple(f"{plain}{table}." for table in module._modules)
            own = [{key: state.pop(key) for key in list(state) if key.startswith(starts)}]
            if options.broadcast_from_rank0:
                distributed.broadcast_object_list(own, src=0)
            state.update({wrapped + key.removeprefix(plain): t for key, t in own[0].items()})
        return stock(model, state, options)

    _torch_private.wrap_state_dict_api(name, get, load)
