"""Small functions that between them use every operator that is lowered, in its odd corners too.

Each takes `x` [batch, 4, height, width] of floats, and `i` [batch, height] of int64 from 0 to 3.
The batch, height and width are dynamic.
"""

import math

import torch
from torch.nn import functional as f

with torch.random.fork_rng([]):
    torch.manual_seed(0)
    V4, V6, M64, T94 = torch.randn(4), torch.randn(6), torch.randn(6, 4), torch.randn(9, 4)
    F1, F2, F3 = torch.randn(6, 2, 3), torch.randn(6, 4, 3, 2), torch.randn(6, 2, 2, 3, 2)
    DEPTHWISE, BACK = torch.randn(4, 1, 3, 3), torch.randn(4, 3, 2, 3)
    BACK1, BACK3 = torch.randn(4, 3, 3), torch.randn(2, 3, 3, 2, 2)
    SMALL_INTEGERS = torch.randint(-3, 4, (4, 3))


def last(x):
    return x.permute(0, 2, 3, 1)


def volume(x):
    return torch.stack([x, x.flip(2), -x], 2)[:, :2]


def put(x, index, value, accumulate=False):
    x = x.clone()
    if accumulate:
        return x.index_put_(index, value, accumulate=True)
    x[index] = value
    return x


def written_attention(x, mask=None, fill=None):
    scores = x @ x.transpose(-1, -2) / math.sqrt(5)
    scores = scores if mask is None else scores + mask
    scores = scores if fill is None else scores.masked_fill(fill, -math.inf)
    return scores.softmax(-1) @ x


def turned(x):
    x = last(x)
    cos, sin = x[:1].cos(), x[:1].sin()
    return x * cos + torch.cat([-x[..., 2:], x[..., :2]], -1) * sin


def repeated_heads(x):
    batch, _, height, width = x.shape
    keys = x[:, :2, None].expand(batch, 2, 2, height, width).reshape(batch, 4, height, width)
    return f.scaled_dot_product_attention(x, keys, keys, is_causal=True)


def above_diagonal(x):
    return torch.ones(x.size(2), x.size(2), dtype=torch.bool).triu(1)


UNARY = """abs neg sigmoid tanh exp erf expm1 sin cos tan atan sinh cosh asinh round trunc ceil
floor sign square reciprocal relu isnan isinf logical_not frac exp2 isfinite""".split()  # noqa: SIM905
POSITIVE = ["sqrt", "rsqrt", "log", "log2", "log10", "log1p", "acosh"]
ACTIVATIONS = """silu gelu hardswish hardsigmoid relu6 elu selu celu leaky_relu softplus mish
hardtanh logsigmoid softsign tanhshrink hardshrink softshrink""".split()  # noqa: SIM905
BINARY = """add sub mul div minimum maximum remainder fmod floor_divide atan2 eq ne lt le gt ge
logical_and logical_or logical_xor""".split()  # noqa: SIM905
INTEGER = """add sub mul div minimum maximum remainder fmod floor_divide eq lt ge bitwise_and
bitwise_or bitwise_xor""".split()  # noqa: SIM905
sdpa = f.scaled_dot_product_attention

CASES = {
    "unary": lambda x, i: [getattr(torch, n)(y) for n in UNARY for y in (x, x.double())],
    "positive": lambda x, i: [
        getattr(torch, n)(y.abs() + 1) for n in POSITIVE for y in (x, i, x.double())
    ],
    "bounded": lambda x, i: [g(x.tanh() * 0.9) for g in (torch.asin, torch.acos, torch.atanh)],
    "activations": lambda x, i: [
        getattr(f, n)(3 * y) for n in ACTIVATIONS for y in (x, x.double())
    ],
    "more activations": lambda x, i: [
        f.gelu(x, approximate="tanh"),
        f.prelu(x, V4),
        f.glu(x, 1),
        x * x.sigmoid(),
    ],
    "binary": lambda x, i: [
        getattr(torch, n)(y, y[:, :1].flip(3)) for n in BINARY for y in (x, x.double())
    ],
    "integers": lambda x, i: [
        getattr(torch, n)(5 * y - 7, 2 * y - 3) for n in INTEGER for y in (i, i.to(torch.int8))
    ],
    "wrapping": lambda x, i: [
        i.to(torch.int8) * 100,
        -i.to(torch.uint8),
        i << 62,
        (i - 2) >> 1,
        ~i,
        ~(i > 1),
        i**3,
        2**i,
    ],
    "bools": lambda x, i: [
        (i > 0) + (i > 1),
        (i > 0) * (i > 1),
        (i > 0) ^ (i > 2),
        (i > 1).sum(),
        (x > 0).float(),
        x.bool(),
    ],
    "promotion": lambda x, i: [
        i / 2,
        i + 0.5,
        i > 1.5,
        2 - x,
        x[:, 0, :, 0] * i,
        x + torch.tensor(2.0, dtype=torch.float64),
        torch.add(x, i[:, None, :, None], alpha=3),
    ],
    "division": lambda x, i: [
        torch.div(y, 1.5 if y is x else -2, rounding_mode=m)
        for m in ("floor", "trunc")
        for y in (x, i)
    ],
    "powers": lambda x, i: [
        x**2,
        x**3,
        x**5,
        x.abs() ** 0.5,
        x.abs() ** -0.5,
        x.abs() ** 1.7,
        1.5**x,
        x.abs() ** x,
    ],
    "clamps": lambda x, i: [
        x.clamp(-0.3, 0.4),
        x.clamp(max=0),
        x.clamp(1, -1),
        i.clamp(1, 2),
        x.clamp(x.flip(3), x.flip(2)),
        x.clamp_min(0.1),
    ],
    "casts": lambda x, i: (
        [
            (9 * x).to(t)
            for t in (torch.int32, torch.int16, torch.float16, torch.bfloat16, torch.float64)
        ]
        + [x.half().float(), i.bfloat16()]
    ),
    "choices": lambda x, i: [
        torch.where(x > 0, x, 0.0),
        x.masked_fill(x < 0, -math.inf),
        torch.where(i > 1, i, -i),
        (x / 0).nan_to_num(),
        torch.lerp(x, -x, 0.3),
    ],
    "made": lambda x, i: [
        torch.arange(x.size(2)),
        torch.arange(1, x.size(3), 0.75),
        torch.full_like(x, 2.5),
        x.new_zeros(x.size(0), 3),
        torch.eye(x.size(2)),
        above_diagonal(x),
        torch.linspace(0, 1, 7),
        torch.ones(3, 2),
    ],
    "sizes": lambda x, i: [
        x * x.size(2),
        x / x.size(3) ** 0.5,
        i + x.size(0) * x.size(2),
        x.size(0) + 1,
        None,
        "text",
    ],
    "views": lambda x, i: [
        x,
        x.flatten(1),
        last(x).reshape(x.size(0), -1, 2),
        x.unflatten(1, (2, 2)).transpose(1, 2),
        x[:, None].squeeze(1),
        x[:, :1].expand(-1, 3, -1, -1),
        x.mT,
    ],
    "slices": lambda x, i: [
        x[:, 1:3],
        x[..., ::2],
        x[:, :, -2:],
        x[:, :, 1:-1, -1],
        x[0],
        x[:, 7:],
        x[:, -9:2],
        *x.chunk(2, 1),
        *x.split([1, 3], 1),
        *x.unbind(1),
    ],
    "joins": lambda x, i: [
        torch.cat([x, -x, x[:, :1]], 1),
        torch.cat([last(x), last(x)], 3),
        torch.stack([i, i], -1),
        torch.cat([i, x[:, 0, :, 0]]),
        x.repeat(2, 1, 1, 3),
        x[:, :1].repeat(2, 1, 2, 1, 1),
        x.repeat_interleave(2, 1),
    ],
    "turns": lambda x, i: [
        x.flip(1, 3),
        x.roll(1, 1),
        x.tril(),
        x.diagonal(1, 1, 2)[..., :1],
        x.unfold(3, 3, 2),
        f.pixel_shuffle(x, 2),
        f.channel_shuffle(x, 2),
    ],
    "strides": lambda x, i: (x * 2).as_strided((2, 3), (1, 2), 1),
    "pads": lambda x, i: (
        [f.pad(x, (1, 2, 0, 1), mode) for mode in ("constant", "reflect", "replicate", "circular")]
        + [
            f.pad(x, (-1, 2, 1, -1), value=3.0),
            f.pad(i, (1, 0), value=7),
            f.pad(x[:, 0], (2, 1), "reflect"),
            f.pad(volume(x), (1,) * 6, "replicate"),
        ]
    ),
    "writes": lambda x, i: [
        put(x, (slice(None), 1), 0.5),
        put(x, (..., slice(1, 3)), x[..., :2]),
        put(x, (slice(None), slice(None, None, 2)), x[:, :2]),
        put(x, x > 0, 1.0),
    ],
    "lookups": lambda x, i: [
        f.embedding(i, T94),
        f.embedding(i.int(), x[0, :, 0]),
        x.index_select(1, i[0]),
        T94[i],
        T94[i - 4, -i],
        x[:, i[0], :, i[0] % 2],
        x[:, i, i % 2],
        f.one_hot(i, 4),
    ],
    "gathers": lambda x, i: [
        x[:, :, :, 0].gather(1, i[:, None, :2]),
        x.gather(3, i[:, None, :, None]),
    ],
    "scatters": lambda x, i: [
        x[..., 0].scatter(1, i[:, None], 2.0),
        x[..., 0].scatter_add(1, i[:, None], x[..., 1]),
        put(x[0, 0], (i[0], i[0] % 2), x[0, 1, :, 0], True),
        x[0].index_add(0, i[0, :2], x[0, :2]),
        put(x, (slice(None), torch.tensor([3, 0])), x[:, :2]),
        x.masked_scatter(x > 0, -x),
    ],
    "scattered folds": lambda x, i: [
        x[0, :, 0, 0].scatter_reduce(0, i[0], x[0, 1, :, 1], how, include_self=own)
        for how in ("sum", "mean", "amin", "amax")
        for own in (True, False)
    ],
    "bags": lambda x, i: [
        f.embedding_bag(i, T94, mode="mean", padding_idx=1),
        f.embedding_bag(
            i[0], T94, torch.tensor([0, 0, 2]), mode="sum", per_sample_weights=x[0, 0, :, 0]
        ),
    ],
    "reductions": lambda x, i: (
        [
            g(y, d, keepdim=k)
            for g in (torch.sum, torch.amax, torch.amin)
            for y in (x, i, x.double())
            for d, k in ((1, False), ((0, -1), True))
        ]
        + [
            x.sum(),
            x.mean(),
            x.mean((2, 3)),
            x.max(),
            x.prod(1),
            (x > 2).any(),
            (x > 0).any(1),
            (x > -1).all(3),
            i.prod(),
        ]
    ),
    "moments": lambda x, i: [
        x.var(1),
        x.var((2, 3), correction=0),
        x.std(),
        *torch.var_mean(x, 1),
        x.norm(dim=1),
        x.norm(1, 2),
        f.normalize(x),
        x.logsumexp(1),
        f.cosine_similarity(x, x.flip(2)),
    ],
    "extremes": lambda x, i: [
        x.argmax(),
        x.argmin(1),
        i.argmax(1, keepdim=True),
        *x.max(2),
        *x.min(-1, keepdim=True),
        *x.topk(2, 1),
        *x.topk(3, largest=False),
        *x.sort(2, descending=True),
        *i.sort(stable=True),
    ],
    "scans": lambda x, i: [
        x.cumsum(2),
        x.cumprod(1),
        (i > 0).cumsum(1),
        i.int().cumsum(0, dtype=torch.int32),
    ],
    "softmaxes": lambda x, i: [
        x.softmax(1),
        x.softmax(-1),
        x.log_softmax(2),
        x.double().softmax(0),
    ],
    "distances": lambda x, i: (
        [
            torch.cdist(x, x.flip(1), p, compute_mode="donot_use_mm_for_euclid_dist")
            for p in (1.0, 2.0, 3.0)
        ]
        + [f.pdist(x[0, :, 0])]
    ),
    "products": lambda x, i: [
        f.linear(last(x), M64, V6),
        last(x) @ M64.T,
        last(x) @ V4,
        V4 @ x[0, :, 0],
        x @ x.mT,
        x @ x[0, 0].T,
        x.double() @ x[:, :1].mT.double(),
        torch.einsum("bchw,bdhw->bcd", x, x),
        torch.addmm(V6, x[:, :, 0, 0], M64.T, beta=2, alpha=0.5),
        f.linear(x, x[0, 0], x[0, 0, :, 0]),
        i[:, :4] @ SMALL_INTEGERS,
    ],
    "layers in a row": lambda x, i: [
        f.silu(f.linear(last(x), M64)) * f.linear(last(x), M64 * 2, V6),
        f.linear(last(x), T94[:4]).relu() + last(x),
        (f.linear(last(x), T94[4:8], V4) / 3 - V4 + last(x)).tanh(),
    ],
    "norms": lambda x, i: (
        [f.layer_norm(last(y), (4,), V4.to(y), V4.to(y)) for y in (x, x.double())]
        + [
            f.layer_norm(x, x.shape[2:]),
            f.layer_norm(last(x + x.flip(1)), (4,)),
            f.rms_norm(last(x), (4,), V4),
            f.group_norm(x, 2, V4, -V4),
            f.group_norm(x.double(), 2),
            f.instance_norm(x),
            f.batch_norm(x, V4, V4.abs(), V4, V4),
            *torch.native_layer_norm(last(x), (4,), None, None, 1e-5),
            f.local_response_norm(x, 2),
        ]
    ),
    "written norm": lambda x, i: (
        V4 * (last(x) * last(x).pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt())
    ),
    "attention": lambda x, i: [
        sdpa(x, x.flip(2), x),
        sdpa(x, x, x, is_causal=True, scale=0.3),
        sdpa(x, x, x, (i > 0)[:, None, None]),
        sdpa(x, x, x, x @ x.mT),
        sdpa(x, x[:, :2], x[:, 2:], enable_gqa=True),
        sdpa(x[0], x[0], x[0, :, :, :2]),
        sdpa(x[0, 0], x[0, 1], x[0, 2]),
        sdpa(volume(x), volume(x), volume(x), ~above_diagonal(x)),
        sdpa(x, x[:1], x[:1]),
    ],
    "written attention": lambda x, i: [
        written_attention(x),
        written_attention(2 * x[0], x[0, 0, :, 0]),
        written_attention(-x, fill=above_diagonal(x)),
        repeated_heads(x),
        turned(x),
    ],
    "convolutions": lambda x, i: [
        f.conv2d(x, F2, V6, (2, 1), (1, 0), (1, 2)),
        f.conv2d(x, F2, padding="same"),
        f.conv2d(x, DEPTHWISE, x[0, :, 0, 0], padding=1, groups=4).relu() + x,
        f.conv2d(f.pad(x, (0, 1, 2, 0)), F2 / F2.norm(), stride=2),
        f.conv_transpose2d(x, BACK, V6, 2, 1, 1, 2),
        f.gelu(f.conv1d(x[..., 0], F1, V6, 2, 1, groups=2)),
        f.conv_transpose1d(x[..., 0], BACK1, None, 2),
    ],
    "volumes": lambda x, i: [
        f.conv3d(volume(x), F3, V6, (2, 1, 1), 1),
        f.conv_transpose3d(volume(x), BACK3, None, 2, 1, 1),
        f.max_pool3d(volume(x), 2, 1, 1),
        f.avg_pool3d(volume(x), 2, 2, 1, count_include_pad=False),
        f.adaptive_avg_pool3d(volume(x), 2),
        f.max_pool3d(volume(x), 2, return_indices=True)[1],
    ],
    "pools": lambda x, i: [
        f.max_pool2d(x, 3, 2, 1),
        f.max_pool2d(x, 2, 2, ceil_mode=True),
        *f.max_pool2d(x, 2, 1, 1, 2, return_indices=True),
        f.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        f.avg_pool2d(x, 2, divisor_override=3),
        f.avg_pool2d(x[0], (1, 2)),
        f.max_pool1d(last(x)[0], 2),
        f.avg_pool1d(x[..., 0], 2),
        f.adaptive_avg_pool2d(x, 1),
        f.adaptive_avg_pool2d(x, (3, 2)),
        f.adaptive_avg_pool1d(x[..., 0], 2),
    ],
    "resizes": lambda x, i: (
        [
            f.interpolate(x, scale_factor=s, mode=m)
            for m in ("nearest", "bilinear", "bicubic")
            for s in (2, 1.5)
        ]
        + [
            f.interpolate(x, (7, 4), mode="bilinear", align_corners=True),
            f.interpolate(x, (3, 11)),
            f.interpolate(x[..., 0], 9, mode="linear"),
            f.interpolate(volume(x), scale_factor=2),
        ]
    ),
    "sampling": lambda x, i: [
        f.grid_sample(x, last(x)[..., :2] / 2, align_corners=False),
        f.unfold(x, 2),
        f.fold(x[:, :, 0, :4], 3, 2),
    ],
}
