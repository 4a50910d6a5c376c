"""Small recommenders on TorchRec's collections."""

import torch
import torchrec
from torch import nn
from torchrec.models.dlrm import DLRM, DLRM_DCN

TABLES = {"t0": (41, ["a", "b"]), "t1": (20, ["c"]), "t2": (33, ["d"])}
KEYS = ["d", "a", "c", "b"]
WIDTH = 16


def bag_configs(means=()):
    def pooling(name):
        return torchrec.PoolingType.MEAN if name in means else torchrec.PoolingType.SUM

    return [
        torchrec.EmbeddingBagConfig(
            rows, WIDTH, name, feature_names=keys, pooling=pooling(name), weight_init_max=1.0
        )
        for name, (rows, keys) in TABLES.items()
    ]


def bags(means=(), **options):
    return torchrec.EmbeddingBagCollection(bag_configs(means), **options)


def sequences(**options):
    configs = [
        torchrec.EmbeddingConfig(rows, WIDTH, name, feature_names=keys, weight_init_max=1.0)
        for name, (rows, keys) in TABLES.items()
    ]
    return torchrec.EmbeddingCollection(configs, **options)


def dlrm(collection=None):
    return DLRM(collection or bags(), 3, [24, WIDTH], [24, 8, 1]).eval()


def dlrm_dcn():
    return DLRM_DCN(bags(), 3, [24, WIDTH], [24, 8, 1], 2, 4).eval()


class Pooled(nn.Module):
    """It reads the columns both by name and as they lie."""

    def __init__(self, sparse):
        super().__init__()
        self.sparse, self.head = sparse, nn.Linear(5 * WIDTH + 3, 2)

    def forward(self, dense, features):
        pooled = self.sparse(features)
        return self.head(torch.cat([dense, pooled.values(), pooled["c"]], 1))


class Unpooled(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse, self.head = sparse, nn.Linear(WIDTH, 2)

    def forward(self, dense, features):
        rows = self.sparse(features)
        return dense.sum(1), {key: self.head(rows[key].values()) for key in KEYS}


def request(samples=4, longest=4, keys=KEYS, weighted=False):
    lengths = torch.randint(longest + 1, (len(keys) * samples,), dtype=torch.int32)
    ids = torch.randint(20, (int(lengths.sum()),))
    weights = torch.randn(len(ids)) if weighted else None
    return torch.randn(samples, 3), torchrec.KeyedJaggedTensor(keys, ids, weights, lengths)


def quantized(model, dtype=torch.qint8):
    """As TorchRec's own tools quantize it, in place."""
    from torchrec.inference.modules import quantize_embeddings

    return quantize_embeddings(model, dtype=dtype, inplace=True)
