"""Random batches of bags, and their lookup in plain differentiable PyTorch."""

import itertools

import torch


def offsets_of(lengths):
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0).to(lengths.dtype)])


def random_bags(rows_per_feature, samples, longest=4):
    """`samples` is one batch size, or one per feature."""
    sizes = [samples] * len(rows_per_feature) if isinstance(samples, int) else samples
    lengths = [torch.randint(longest + 1, (size,)) for size in sizes]
    ids = [
        torch.randint(rows, (int(n.sum()),))
        for rows, n in zip(rows_per_feature, lengths, strict=True)
    ]
    return torch.cat(ids), offsets_of(torch.cat(lengths))


def plain_lookup(weight_per_feature, indices, offsets, pooling, sample_weights=None):
    samples = (len(offsets) - 1) // len(weight_per_feature)
    features = []
    for f, weight in enumerate(weight_per_feature):
        bags = []
        for start, end in itertools.pairwise(offsets[f * samples : (f + 1) * samples + 1].tolist()):
            rows = weight[indices[start:end]]
            if sample_weights is not None:
                rows = rows * sample_weights[start:end, None]
            if pooling != "none":
                rows = rows.sum(0, keepdim=True) / (max(end - start, 1) if pooling == "mean" else 1)
            bags.append(rows)
        features.append(torch.cat(bags) if bags else weight[:0])
    return torch.cat(features, dim=0 if pooling == "none" else 1)
