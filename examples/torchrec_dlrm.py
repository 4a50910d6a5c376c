"""Trains TorchRec's own DLRM, sharded, with opsmith's kernels, layers and backend under it.

    torchrun --standalone --nproc-per-node 2 examples/torchrec_dlrm.py [--optimizer adam] [--stock]

The clicks are synthetic: each id has a hidden appeal, which the model has to recover.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.optim.apply_optimizer_in_backward import (
    _apply_optimizer_in_backward as apply_optimizer_in_backward,
)
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.models.dlrm import DLRM
from torchrec.optim.optimizers import in_backward_optimizer_filter

import opsmith

FEATURES = [f"feature_{i}" for i in range(8)]
DENSE_FEATURES = 13
WIDTH = 64
BAG_LENGTH = 4
OPTIMIZERS = {"adagrad": (torch.optim.Adagrad, 0.05), "adam": (torch.optim.Adam, 0.01)}


def build(
    rows: int, optimizer_name: str, stock: bool
) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    tables = [
        EmbeddingBagConfig(rows, WIDTH, f"table_{name}", feature_names=[name]) for name in FEATURES
    ]
    bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
    dlrm = DLRM(bags, DENSE_FEATURES, [256, WIDTH], [256, 128, 1])
    if not stock:
        opsmith.accelerate_(dlrm)
    optimizer_class, rate = OPTIMIZERS[optimizer_name]
    apply_optimizer_in_backward(optimizer_class, bags.parameters(), {"lr": rate})
    model = DistributedModelParallel(dlrm, device=torch.device("cpu"))
    dense = [parameter for _, parameter in in_backward_optimizer_filter(model.named_parameters())]
    return model, torch.optim.Adam(dense, 1e-3)


def make_batch(rows: int, samples: int) -> tuple[torch.Tensor, KeyedJaggedTensor, torch.Tensor]:
    # Low ids are far more common, as in real logs.
    ids = (rows ** torch.rand(len(FEATURES), samples, BAG_LENGTH)).long() - 1
    clicks = (ids * 12.9898).sin().sum((0, 2))
    lengths = torch.full((len(FEATURES) * samples,), BAG_LENGTH)
    sparse = KeyedJaggedTensor(FEATURES, ids.flatten(), lengths=lengths)
    return torch.rand(samples, DENSE_FEATURES), sparse, (clicks > clicks.median()).float()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adagrad")
    parser.add_argument("--stock", action="store_true", help="use nothing of opsmith's")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--batch-size", type=int, default=1024)
    arguments = parser.parse_args()

    if not arguments.stock:
        opsmith.fbgemm.enable()
    dist.init_process_group("gloo" if arguments.stock else "opsmith")
    torch.manual_seed(dist.get_rank())
    model, optimizer = build(arguments.rows, arguments.optimizer, arguments.stock)
    seconds = []
    for step in range(1, arguments.steps + 1):
        dense, sparse, clicks = make_batch(arguments.rows, arguments.batch_size)
        start = time.perf_counter()
        logits = model(dense, sparse).squeeze(1)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, clicks)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
        if dist.get_rank() == 0 and (step == 1 or step % 10 == 0):
            print(
                f"step {step:4}  loss {loss.item():.4f}  {statistics.median(seconds) * 1e3:.1f} ms"
            )
    if dist.get_rank() == 0:
        print("opsmith's kernels ran:", opsmith.fbgemm.call_counts())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
