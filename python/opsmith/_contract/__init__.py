"""What every operator owes PyTorch's tools, derived from its schema.

The stable ABI shows a C++ kernel neither gradients nor version counters, so these duties are
Python kernels in PyTorch's dispatcher, above the one that computes. bindings/torch/contract.h has
those that concern memory.
"""

import torch

from opsmith._contract import derivatives, lazy_views, writes
from opsmith._contract.signature import Signature
from opsmith._torch_private import Operator

Library = torch.library.Library


def enforce(library: Library, operator: Operator, *, differentiable: bool) -> None:
    """Registers the kernels for one of our operators. `differentiable` is False for integers."""
    signature = Signature.of(operator)
    _enforce_on_arguments(library, operator, signature, "Autograd")
    if not signature.written:
        kernel = derivatives.kernel(operator, signature) if differentiable else _SKIP
        library.impl(operator, kernel, "Autograd", with_keyset=differentiable)


def enforce_on_borrower(library: Library, theirs: Operator, ours: Operator) -> None:
    """The same for another library's operator that runs our CPU kernel. Gradients stay its own."""
    _enforce_on_arguments(library, theirs, Signature.of(ours), "AutogradCPU")


_SKIP = torch.library.fallthrough_kernel


def _enforce_on_arguments(
    library: Library, operator: Operator, signature: Signature, autograd_key: str
) -> None:
    resolve = lazy_views.kernel(operator, signature)
    for key in ("Conjugate", "Negative"):
        library.impl(operator, resolve, key, with_keyset=True)
    if signature.written:
        # Inference mode skips the Autograd key, where versions must still advance.
        library.impl(operator, _SKIP, autograd_key)
        library.impl(
            operator, writes.kernel(operator, signature), "ADInplaceOrView", with_keyset=True
        )
    if set(signature.written) & set(signature.lists):
        library.impl(operator, writes.refusing_the_tracer(signature), "Tracer")
