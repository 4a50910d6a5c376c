"""What `config.json` holds under `quantization_config`."""

from collections.abc import Iterable, Mapping

from transformers.utils.quantization_config import QuantizationConfigMixin

from opsmith._quantize.request import Override, Request
from opsmith._weights.layout import Activations
from opsmith.formats import Block

METHOD = "opsmith"


class QuantizationConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """Give one to `from_pretrained`, to quantize each weight as it is loaded.

    The options are those of `quantize_`. A saved model's weights describe themselves, so loading
    one needs only the last two arguments, which `quantize_` fills in.

    Args:
        folded: By a convolution's name, the batch norm that was folded into it.
        derived: The layers whose weight normalisation or pruning was applied for good.
    """

    def __init__(
        self,
        weights: str,
        *,
        activations: Activations = None,
        group_size: int | Block | None = None,
        offsets: bool | None = None,
        skip: str | Iterable[str] = (),
        overrides: Mapping[str, Override] | None = None,
        quant_method: str = METHOD,
        folded: Mapping[str, str] | None = None,
        derived: Iterable[str] = (),
    ) -> None:
        request = Request(weights, activations, group_size, offsets, skip, overrides)
        self.weights, self.activations, self.offsets = weights, activations, offsets
        self.group_size, self.skip = request.group_size, request.skip
        self.overrides = request.overrides
        self.quant_method, self.folded, self.derived = METHOD, dict(folded or {}), list(derived)

    def request(self) -> Request:
        options = (self.weights, self.activations, self.group_size, self.offsets)
        return Request(*options, self.skip, self.overrides)
