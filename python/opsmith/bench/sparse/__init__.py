"""`opsmith bench sparse`: each `torch.ops.fbgemm` operator with the plug-in on and off."""

import importlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from opsmith.bench import harness
from opsmith.bench.report import Row, Table
from opsmith.bench.sparse import cases

# Inputs rotate through this much memory, several times a last-level cache, or this many sets.
_ROTATION_BYTES = 160 << 20
_MOST_SETS = 64


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _rivals(name: str, size: str) -> tuple[cases.Run, dict[str, cases.Run]]:
    """What runs with the plug-in on, and what it is compared with."""
    operator = getattr(torch.ops.fbgemm, name)
    if name == "keyed_jagged_index_select_dim1":
        return operator, {"FBGEMM": cases.select_with_permute_1d}
    if name == "group_index_select_dim0":
        both = cases.with_backward(operator)
        stock = {"FBGEMM": both} if size == "small" else {}  # It makes several calls per index.
        return both, {**stock, "PyTorch": cases.with_backward(cases.index_select_each)}
    if name == "get_unique_indices":
        stock = {"FBGEMM": cases.trimmed_unique} if size == "small" else {}
        return cases.trimmed_unique, {**stock, "PyTorch": cases.torch_unique}
    return operator, {"FBGEMM": operator}


def _rotating(run: cases.Run, sets: Sequence[Sequence[Any]]) -> harness.Call:
    return lambda number: run(*sets[number % len(sets)])


def _compare(inputs: type[cases.Inputs], name: str, size: str, seconds: float) -> Row:
    harness.progress(f"{size}, {name}")
    torch.manual_seed(0)
    sets = [getattr(inputs(cases.SIZES[size]), name)()]
    input_bytes = sum(tensor.nbytes for tensor in _tensors(sets[0]))
    while len(sets) < min(max(_ROTATION_BYTES // input_bytes, 2), _MOST_SETS):
        sets.append(getattr(inputs(cases.SIZES[size]), name)())

    ours, peers = _rivals(name, size)
    with harness.plugged_in():
        results = _tensors(ours(*sets[0]))
    for peer, run in peers.items():
        for mine, theirs in zip(results, _tensors(run(*sets[0])), strict=True):
            tolerance = 1e-5 if mine.is_floating_point() else 0
            harness.require_same(f"{peer}'s {name}", mine, theirs.to(mine.dtype), tolerance)

    # Reads and writes as many bytes as the operator does together, into memory already mapped.
    copied = (input_bytes + sum(tensor.nbytes for tensor in results)) // 2
    buffers = [(torch.ones(copied, dtype=torch.uint8),) for _ in sets]
    target = torch.ones(copied, dtype=torch.uint8)
    calls = [_rotating(run, sets) for run in (ours, *peers.values())]
    calls.append(_rotating(target.copy_, buffers))
    times = [1e6 * each for each in harness.median_seconds(calls, seconds, [harness.plugged_in])]
    row: Row = {"size": size, "operator": name, "opsmith us": times[0]}
    by_peer = dict(zip(peers, times[1:], strict=False))
    for peer in ("FBGEMM", "PyTorch"):
        row[f"{peer} us"] = by_peer.get(peer)
        row[f"x {peer}"] = harness.ratio(by_peer.get(peer), times[0])
    return {**row, "copy us": times[-1]}


def _summary(group: str, size: str, rows: Sequence[dict[str, Any]]) -> Row:
    timed = [row for row in rows if row["FBGEMM us"] is not None]
    ratios = [row["x FBGEMM"] for row in timed if row["PyTorch us"] is None]
    return {
        "operators": group,
        "size": size,
        "geometric mean x FBGEMM": harness.geometric_mean(ratios),
        "least": min(ratios),
        "most us behind FBGEMM": max(row["opsmith us"] - row["FBGEMM us"] for row in timed),
    }


def run(settings: harness.Settings) -> list[Table]:
    importlib.import_module("fbgemm_gpu")
    operators = Table(
        "Sparse operators. 'x A' is A's time over opsmith's.",
        charted={"x FBGEMM": "Sparse and jagged / FBGEMM"},
    )
    summary = Table("Sparse operators. The mean leaves out the two that are compared with PyTorch.")
    for size, (group, inputs) in itertools.product(
        settings.select(cases.SIZES), cases.GROUPS.items()
    ):
        rows = [
            _compare(inputs, name, size, settings.seconds) for name in cases.operators_of(inputs)
        ]
        operators.rows += rows
        summary.rows.append(_summary(group, size, rows))
    return [operators, summary]
