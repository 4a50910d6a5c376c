"""Runs `torch.ops.fbgemm` on the CPU with opsmith's kernels. docs/fbgemm.md has the details."""

import contextlib
import importlib
import threading
import warnings

import torch

from opsmith import _fbgemm_release
from opsmith._ops.lending import BOUNDS_CHECK
from opsmith._ops.library import ops
from opsmith._torch_private import unregister
from opsmith.fbgemm import _module, _packing, _routes

__all__ = ["call_counts", "disable", "enable", "is_enabled", "operators"]

_lock = threading.Lock()
_undo: contextlib.ExitStack | None = None


def enable() -> None:
    """Routes FBGEMM's CPU operators to opsmith, and lets its module train with Adam."""
    global _undo
    with _lock:
        if _undo is not None:
            return
        routes = _usable_routes()
        with contextlib.ExitStack() as undo, warnings.catch_warnings():
            # PyTorch warns of every replaced kernel, and FBGEMM of each module it cannot import.
            warnings.simplefilter("ignore")
            library = torch.library.Library("fbgemm", "IMPL")
            undo.callback(unregister, library)
            undo.callback(ops._lend_kernels, "fbgemm", [], [])
            lent = {route.name: route.lent for route in routes if route.lent}
            ops._lend_kernels("fbgemm", list(lent), list(lent.values()))
            for route in routes:
                route.register(library)
            if _routes.ADAM_LOOKUP in (route.name for route in routes):
                # Importing PyTorch's checkpointing is slow, so `import opsmith` does not.
                from opsmith.fbgemm import _checkpoints

                undo.enter_context(_module.patched())
                undo.enter_context(_checkpoints.patched())
            _undo = undo.pop_all()


def disable() -> None:
    """Gives the operators back to FBGEMM."""
    global _undo
    with _lock:
        if _undo is not None:
            _undo.close()
            _undo = None


def is_enabled() -> bool:
    """Whether the plug-in is on."""
    return _undo is not None


def operators() -> list[str]:
    """The names in `torch.ops.fbgemm` that `enable()` takes over from the installed release."""
    return sorted(route.name for route in _usable_routes())


def call_counts() -> dict[str, int]:
    """How often each kernel has run in this process, by its name in `torch.ops.opsmith`."""
    counts = dict(zip(*ops._call_counts(), strict=True))
    counts["bounds_check_indices"] += counts.pop(BOUNDS_CHECK)
    return {name: count for name, count in counts.items() if count}


def _usable_routes() -> list[_routes.Route]:
    try:
        package = importlib.import_module("fbgemm_gpu")
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        if problem := _fbgemm_release.problem():
            raise ImportError(f"FBGEMM cannot be loaded: {problem}") from error
        if isinstance(error, ModuleNotFoundError) and error.name == "fbgemm_gpu":
            command = _fbgemm_release.install_command()
            raise ImportError(f"opsmith.fbgemm needs FBGEMM: {command}") from error
        raise
    _packing.define_missing_operators(package)
    return [route for route in _routes.ROUTES if route.matches_installed()]
