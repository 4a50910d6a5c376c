"""Writes docs/python.md from the signatures and docstrings of the public names."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

PAGE = Path(__file__).parents[1] / "docs/python.md"
# Each public module, with what it is for.
MODULES = {
    "opsmith": "The three jobs, and the operators that have no module of their own.",
    "opsmith.nn": "Modules: [trained tables](embedding.md), [served tables](serving.md), "
    "[layers](gemm.md), [convolutions](conv.md) and [split layers](collective.md).",
    "opsmith.optim": "The optimizers of embedding tables. [embedding.md](embedding.md#optimizers) "
    "has their formulas.",
    "opsmith.fbgemm": "[The plug-in](fbgemm.md) for TorchRec and FBGEMM.",
    "opsmith.torchrec": "For [TorchRec's models that are not sharded](fbgemm.md#unsharded-models).",
    "opsmith.functional": "[Operators for inference](elementwise.md). Those with no description "
    "do what PyTorch's function of that name does.",
    "opsmith.formats": "[Number formats](gemm.md#number-formats).",
    "opsmith.fft": "[Fourier transforms](signal.md), each as in `torch.fft`.",
    "opsmith.audio": "[Fixed-point audio](signal.md#fixed-point-audio).",
    "opsmith.random": "[Random numbers](random.md).",
    "opsmith.gpu": "[GPU packs, and their checks](gpu.md).",
}
# Users get these from a function, and do not call their constructors.
ONLY_RETURNED = ("LanguageModel", "Program", "QuantizationReport", "QuantizedWeight")
HEAD = """# Python reference

This lists every public name, with its arguments and the start of its docstring. `help(NAME)` shows
the rest, and the types. The operators behind these names are in `torch.ops.opsmith`, and each
topic's page names its own. `scripts/reference_page.py` writes this page.
"""


class Source(str):
    """Text that a signature shows as it stands."""

    def __repr__(self) -> str:
        return str(self)


def arguments(function: Any, is_method: bool) -> str:
    parameters = list(inspect.signature(function).parameters.values())[is_method:]
    plain = []
    for each in parameters:
        default = each.default
        if default is not each.empty:
            default = Source(
                "..." if " at 0x" in repr(default) else repr(default).replace("'", '"')
            )
        plain.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(plain))


def summary(thing: Any) -> str:
    """The first paragraph, if it is opsmith's own."""
    text = vars(thing).get("__doc__") if inspect.isclass(thing) else thing.__doc__
    if not text or re.match(r"\w+\(", text):
        return ""
    return " ".join(inspect.cleandoc(text).partition("\n\n")[0].split())


def is_ours(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("opsmith")


def entry(text: str, thing: Any) -> str:
    return f"- `{text}`" + (f": {about}" if (about := summary(thing)) else "")


def members(cls: Any) -> Iterator[str]:
    """Those that it adds to PyTorch's classes, and `forward`."""
    inherited = {name for base in cls.__mro__ if not is_ours(base) for name in vars(base)}
    own = {n: m for base in reversed(cls.__mro__) if is_ours(base) for n, m in vars(base).items()}
    for name, member in own.items():
        if name != "forward" and (name.startswith("_") or name in inherited):
            continue
        if isinstance(member, property):
            yield entry(f".{name}", member)
        elif inspect.isfunction(function := getattr(member, "__func__", member)):
            yield entry(
                f".{name}{arguments(function, not isinstance(member, staticmethod))}", function
            )


def described(name: str, thing: Any) -> Iterator[str]:
    if not inspect.isclass(thing):
        is_function = callable(thing) and is_ours(getattr(thing, "func", thing))
        yield entry(name + arguments(thing, False), thing) if is_function else f"- `{name}`"
        return
    if issubclass(thing, tuple | dict):
        name += f"({', '.join(thing.__annotations__)})"
    elif is_ours(thing.__init__) and name not in ONLY_RETURNED:
        name += arguments(thing.__init__, True)
    yield entry(name, thing)
    yield from (f"  {line}" for line in members(thing))


def public_names(module: ModuleType) -> list[str]:
    names = (name for name in dir(module) if name in module.__all__ or name not in vars(module))
    return [n for n in names if not n.startswith("_") and f"{module.__name__}.{n}" not in MODULES]


def page() -> str:
    lines = [HEAD]
    for path, purpose in MODULES.items():
        module = importlib.import_module(path)
        lines += [f"## `{path}`\n", f"{purpose}\n"]
        for name in sorted(public_names(module), key=str.lower):
            lines += described(name, getattr(module, name))
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
