"""The same training step in each library."""

import abc
import logging
from collections.abc import Sequence

import torch
from torch import Tensor

import opsmith
from opsmith.bench.embedding.workloads import Batch, Workload

LEARNING_RATE = 0.01
EPS = 1e-4  # Large enough that a gradient which cancels to almost zero cannot flip an update.

# How many floats of state each optimizer keeps per weight.
STATE_PER_WEIGHT = {"sgd": 0, "adagrad": 1, "rowwise_adagrad": 0, "adam": 2}


class Trainer(abc.ABC):
    name: str
    weights: Sequence[Tensor]

    @abc.abstractmethod
    def step(self, batch: Batch, gradient: Tensor) -> Tensor:
        """Forward, backward and update. Returns the forward pass's output."""


class _Fused(Trainer):
    """A module whose backward pass updates its tables."""

    module: torch.nn.Module

    def step(self, batch: Batch, gradient: Tensor) -> Tensor:
        out: Tensor = self.module(*batch)
        out.backward(gradient)
        return out


class Opsmith(_Fused):
    name = "opsmith"

    def __init__(self, workload: Workload, optimizer: str, dtype: torch.dtype = torch.float32):
        optimizers = {
            "sgd": opsmith.optim.SGD(LEARNING_RATE),
            "adagrad": opsmith.optim.Adagrad(LEARNING_RATE, EPS),
            "rowwise_adagrad": opsmith.optim.RowwiseAdagrad(LEARNING_RATE, EPS),
            "adam": opsmith.optim.Adam(LEARNING_RATE, eps=EPS),
        }
        self.module = module = opsmith.nn.TableBatchedEmbedding(
            {str(i): (table.rows, table.width) for i, table in enumerate(workload.tables)},
            "sum" if workload.pooled else "none",
            optimizers[optimizer],
            dtype=dtype,
            init_range=0.1,
            seed=0,
        )
        self.weights = list(module.weights.values())


class Fbgemm(_Fused):
    name = "FBGEMM"

    def __init__(self, workload: Workload, optimizer: str):
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

        logging.disable(logging.INFO)
        host = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
        self.module = module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(table.rows, table.width, *host) for table in workload.tables],
            optimizer=tbe.OptimType[f"EXACT_{optimizer.upper()}"],
            learning_rate=LEARNING_RATE,
            eps=EPS,
            pooling_mode=tbe.PoolingMode.SUM if workload.pooled else tbe.PoolingMode.NONE,
        )
        self.weights = module.split_embedding_weights()


class Pytorch(Trainer):
    """Sparse `EmbeddingBag`s or `Embedding`s, and `torch.optim`, which has no row-wise Adagrad."""

    name = "PyTorch"

    def __init__(self, workload: Workload, optimizer: str):
        self.workload = workload
        parameters = [torch.zeros(t.rows, t.width, requires_grad=True) for t in workload.tables]
        self.optimizer: torch.optim.Optimizer
        if optimizer == "sgd":
            self.optimizer = torch.optim.SGD(parameters, LEARNING_RATE)
        elif optimizer == "adagrad":
            self.optimizer = torch.optim.Adagrad(parameters, LEARNING_RATE, eps=EPS)
        else:
            # SparseAdam adds eps before the bias correction; this makes the first steps equal.
            self.optimizer = torch.optim.SparseAdam(parameters, LEARNING_RATE, eps=EPS * 0.001**0.5)
        self.weights = parameters
        self.inputs: dict[int, list[tuple[Tensor, Tensor]]] = {}

    def prepare(self, batches: Sequence[Batch]) -> None:
        """Splits batches by table beforehand, as a PyTorch user's loader would."""
        for batch in batches:
            starts = batch.offsets[:-1].view(len(self.weights), -1)
            ids = self.workload.ids_by_table(batch)
            self.inputs[id(batch)] = list(zip(ids, starts - starts[:, :1], strict=True))

    def step(self, batch: Batch, gradient: Tensor) -> Tensor:
        functional = torch.nn.functional
        inputs = zip(self.weights, self.inputs[id(batch)], strict=True)
        if self.workload.pooled:
            bags = [
                functional.embedding_bag(i, w, o, mode="sum", sparse=True) for w, (i, o) in inputs
            ]
            out = torch.cat(bags, dim=1)
        else:
            out = torch.cat([functional.embedding(i, w, sparse=True) for w, (i, _) in inputs])
        out.backward(gradient)
        with torch.sparse.check_sparse_tensor_invariants(False):
            self.optimizer.step()
        self.optimizer.zero_grad()
        return out
