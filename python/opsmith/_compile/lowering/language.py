"""The operators that stand in for a language model's attention and experts."""

from opsmith._compile.builder import Builder, Value, real
from opsmith._compile.lowering.table import fixed, lowers, require, require_float32


@lowers("opsmith::_cached_attention")
def _cached_attention(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    scale: float | None,
    window: int,
    soft_cap: float,
) -> Value:
    require_float32(query, key, value)
    fixed(scale, window, soft_cap)
    settings = {"scale": None if scale is None else real(scale), "soft_cap": real(soft_cap)}
    return g.add(
        "cached_attention", [query, key, value], g.dtype, g.shape, sizes=[window], **settings
    )


@lowers("opsmith::_experts")
def _experts(g: Builder, x: Value, weights: Value, choices: Value, count: int) -> Value:
    require_float32(x, weights)
    require(weights.is_constant, "weights that depend on the inputs")
    return g.add("experts", [x, weights, choices], g.dtype, g.shape, groups=count)
