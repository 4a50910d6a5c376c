"""The compiled operators."""

from importlib.resources import files

import torch

torch.ops.load_library(str(files("opsmith") / "libopsmith_torch.so"))

ops = torch.ops.opsmith
library = torch.library.Library("opsmith", "FRAGMENT")


def returns_nothing(*names: str) -> None:
    """For operators that only work in place: they have nothing to fake or to differentiate."""
    for name in names:
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"opsmith::{name}", lambda *_, **__: None)


returns_nothing("_use_huge_pages")
