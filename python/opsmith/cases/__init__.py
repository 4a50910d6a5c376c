"""`opsmith cases`: runs files in the case format of Ascend Transformer Boost (ATB)."""

import argparse
import sys
from collections import Counter
from pathlib import Path
from types import ModuleType

import torch

from opsmith.cases import block_copy, linear, linear_parallel, parsing, table
from opsmith.cases.case import (
    CHIPS,
    MOST_BYTES,
    MOST_RANKS,
    STAGES,
    Case,
    MalformedError,
    MismatchError,
    RefusedError,
    SkippedError,
)

# Each has `check`, which applies the model of ATB's rules, and `prepare`, which ignores them.
_OPERATIONS = {
    "blockcopyoperation": block_copy,
    "linearoperation": linear,
    "linearparalleloperation": linear_parallel,
}
_MODELLED_CODES = {
    f"ERROR_INVALID_{code}"
    for code in (
        *("PARAM", "IN_TENSOR_NUM", "TENSOR_DTYPE", "TENSOR_FORMAT", "TENSOR_DIM"),
        *("TENSOR_DIM_NUM", "TENSOR_SIZE", "TENSOR_INI_MATCH"),
    )
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Runs BlockCopyOperation, LinearOperation and LinearParallelOperation cases. One with more "
        f"than {MOST_RANKS} ranks or {MOST_BYTES >> 30} GiB of tensors is skipped. The exit status "
        "is 1 if any case fails."
    )
    parser.add_argument("file", type=Path, metavar="FILE.csv")
    parser.add_argument("--seed", type=int, default=0, help="of the data (default: 0)")
    parser.set_defaults(run=_run_file)


def _run_file(arguments: argparse.Namespace) -> int:
    rows = table.read(arguments.file)
    if not rows:
        raise ValueError(f"{arguments.file} has a header, but no cases")
    counts: Counter[str] = Counter()
    for number, row in enumerate(rows, 1):
        torch.manual_seed(arguments.seed + number)
        outcome, reason = _outcome(row)
        counts[outcome] += 1
        label = " ".join(filter(None, (row("CaseNum")[:20], row("CaseName")[:80])))
        text = f"[{number}/{len(rows)}] {label}: {outcome}" + (
            f": line {row.line}{reason}" if reason else ""
        )
        printable = "".join(c if c.isprintable() else "?" for c in text)
        encoding = sys.stdout.encoding or "utf-8"
        print(printable.encode(encoding, "replace").decode(encoding), flush=True)
    print("{passed} passed, {failed} failed, {skipped} skipped".format_map(counts))
    return 1 if counts["failed"] else 0


def _outcome(row: table.Row) -> tuple[str, str]:
    try:
        _run_case(row)
    except MalformedError as error:
        position = row.position(error.column)
        return (
            "failed",
            f", column {f'{position} ({error.column})' if position else error.column}: {error}",
        )
    except SkippedError as error:
        return "skipped", f": {error}"
    except (MismatchError, MemoryError, RuntimeError, ValueError) as error:
        return "failed", f": {error}"
    return "passed", ""


def _run_case(row: table.Row) -> None:
    row.check_length()
    name = row("OpName").partition("_")[0]
    if not name.lower().endswith("operation"):
        raise MalformedError(
            "OpName", f"expected a name such as LinearOperation, got {name[:80]!r}"
        )
    if name.lower() not in _OPERATIONS:
        raise SkippedError(f"{name[:80]} is not one of the operations that this command runs")
    case, operation = parsing.parse(row), _OPERATIONS[name.lower()]
    if case.expected == "NO_ERROR":
        _expect_success(operation, case)
    else:
        _expect_refusal(operation, case)


def _expect_success(operation: ModuleType, case: Case) -> None:
    """ATB's rules matter only if opsmith cannot compute the case."""
    try:
        execute = operation.prepare(case)
    except (MismatchError, SkippedError) as obstacle:
        whole = case.last_stage == "E"
        refusal = None if whole and case.chip not in CHIPS else _refusal(operation, case)
        if refusal and STAGES.index(refusal.stage) <= STAGES.index(case.last_stage):
            raise MismatchError(f"expected NO_ERROR, got {refusal}; {obstacle}") from None
        # A case that stops early need not describe a whole computation.
        if whole:
            raise
    else:
        if case.last_stage == "E":
            execute()


def _expect_refusal(operation: ModuleType, case: Case) -> None:
    expected = f"{case.last_stage}:{case.expected}"
    if case.last_stage == "E" or case.expected not in _MODELLED_CODES:
        raise SkippedError(f"the rules by which ATB answers {expected} are not known")
    refusal = _refusal(operation, case)
    if refusal is None:
        raise MismatchError(f"expected {expected}, but the case is valid")
    if (refusal.stage, refusal.code) != (case.last_stage, case.expected):
        raise MismatchError(f"expected {expected}, got {refusal}")


def _refusal(operation: ModuleType, case: Case) -> RefusedError | None:
    if case.chip not in CHIPS:
        raise SkippedError(f"ATB's rules for the Ascend {case.chip[:40].upper()} are not known")
    try:
        operation.check(case)
    except RefusedError as refusal:
        return refusal
    return None
