"""Learns from MovieLens ratings in the order of time, with 64-bit ids and a budget of rows.

Each batch is predicted before it is trained on. `DynamicEmbedding` gives its rows to the ids in
use, and the hashing trick shares as much memory among all the ids there have ever been.
Needs `pip install opsmith[examples]`.
"""

import sys
from collections.abc import Callable
from typing import Any

import pandas as pd
import torch
from torch import Tensor

import movielens
import opsmith

WIDTH = 16
BATCH_SIZE = 32
BUDGETS = (250, 1000, 4000)
ROW_BYTES = 4 * WIDTH + 4  # The weights, and row-wise Adagrad's sum.


def hashed_ids(frame: pd.DataFrame) -> Tensor:
    """[2, ratings]: each user and film as a production system has them, hashed to 64 bits."""
    names = [column + frame[column].astype(str) for column in ("user", "film")]
    return torch.stack(
        [torch.tensor(pd.util.hash_array(n.to_numpy(object)).view("int64")) for n in names]
    )


def settings() -> dict[str, Any]:
    """Users and films share one table, and so one budget."""
    optimizer = opsmith.optim.RowwiseAdagrad(lr=0.1)
    return {"optimizer": optimizer, "features": ["ids", "ids"], "init_range": 0.05, "seed": 0}


def predict_and_train(tables: Callable[..., Tensor], ids: Tensor, liked: Tensor) -> float:
    """The AUC of a factorisation, in which a row's first number is its id's bias."""
    scores = []
    for batch, labels in zip(ids.split(BATCH_SIZE, 1), liked.split(BATCH_SIZE), strict=True):
        users, films = tables(batch.flatten(), torch.arange(batch.numel() + 1)).split(WIDTH, 1)
        logits = users[:, 0] + films[:, 0] + (users[:, 1:] * films[:, 1:]).sum(1)
        torch.nn.functional.binary_cross_entropy_with_logits(logits, labels.float()).backward()
        scores.append(logits.detach())
    return movielens.auc(torch.cat(scores), liked)


def compare(frame: pd.DataFrame, budget: int) -> dict[str, float]:
    ids, liked = hashed_ids(frame), torch.tensor((frame["rating"] >= 4).to_numpy())
    dynamic = opsmith.nn.DynamicEmbedding(
        {"ids": WIDTH}, max_rows=budget, eviction="lfu", **settings()
    )
    dynamic_auc = predict_and_train(dynamic, ids, liked)
    statistics = dynamic.statistics()["ids"]
    memory = statistics.rows * ROW_BYTES + statistics.map_bytes
    rows = memory // ROW_BYTES
    fixed = opsmith.nn.TableBatchedEmbedding({"ids": (rows, WIDTH)}, **settings())
    return {
        "kB": memory // 1000,
        "dynamic rows": statistics.rows,
        "evictions": statistics.evictions,
        "dynamic AUC": round(dynamic_auc, 4),
        "hashed rows": rows,
        "hashed AUC": round(predict_and_train(fixed, ids % rows, liked), 4),
    }


def main() -> None:
    try:
        frame = movielens.in_time_order(movielens.command_line(__doc__).ratings)
        users, films = frame["user"].nunique(), frame["film"].nunique()
        print(f"{len(frame):,} MovieLens ratings by {users:,} users of {films:,} films\n")
        print(pd.DataFrame([compare(frame, budget) for budget in BUDGETS]).to_string(index=False))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
