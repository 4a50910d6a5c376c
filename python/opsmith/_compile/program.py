"""A compiled model."""

import dataclasses
import json
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from opsmith._compile.lowered import Lowered
from opsmith._compile.quick_call import quick_call
from opsmith._compile.signature import Signature
from opsmith._ops.graph import run_program
from opsmith._ops.library import ops
from opsmith._torch_private import breaks_the_graph

FilePath = str | os.PathLike[str]


class NodeTime(NamedTuple):
    name: str
    """That of the module, and of the last of PyTorch's operators that the node stands for."""
    operator: str
    seconds: float
    share: float


class Profile(list[NodeTime]):
    """Each node that does any work, in order. Printing it shows the totals by operator too."""

    def __str__(self) -> str:
        totals: dict[str, list[NodeTime]] = defaultdict(list)
        for node in self:
            totals[node.operator].append(node)
        summed = [
            NodeTime(
                f"{len(nodes)} in all",
                kind,
                sum(n.seconds for n in nodes),
                sum(n.share for n in nodes),
            )
            for kind, nodes in totals.items()
        ]
        width = max(map(len, totals), default=0)
        lines = [
            f"{n.seconds * 1e3:9.3f} ms {n.share:6.1%}  {n.operator:{width}}  {n.name}" if n else ""
            for n in [*self, None, *sorted(summed, key=lambda n: -n.seconds)]
        ]
        return "\n".join([*lines, f"{sum(n.seconds for n in self) * 1e3:9.3f} ms"])


class Program:
    """What `opsmith.compile` and `opsmith.load` give. Call it as the model was called.

    It has its own copy of the weights, which only a delta changes, and threads may call it at once.
    It has no derivative, so a backward pass through it raises.
    """

    def __init__(
        self, lowered: Lowered, handles: Sequence[Tensor], tensors: Mapping[str, Tensor]
    ) -> None:
        """Each part has a handle. `tensors` are those that the fallbacks read."""
        self._lowered = dataclasses.replace(lowered, parts=[], constants={})
        self._handles, self._tensors = handles, tensors
        self._quick_call = quick_call(lowered, handles[0])

    @property
    def fallbacks(self) -> list[str]:
        """The operators that run in PyTorch. There are none if the program is all native."""
        return list(self._lowered.fallbacks)

    @property
    def tables(self) -> dict[str, str]:
        """The row type of each embedding table, by name."""
        return {t["name"]: t["type"] for handle in self._handles for t in tables_of(handle)}

    @property
    def deltas_applied(self) -> int:
        """How many deltas have followed its base, with those that its file included."""
        revision = ops._program_revision(self._handles[0])
        return revision[1] if revision else 0

    def apply_delta(self, path: FilePath) -> None:
        """Applies the next delta that a `Publisher` has written, while other threads go on calling.
        Any other file is refused, and then nothing has changed."""
        ops._apply_delta(self._handles[0], os.fsencode(path))

    def _run_part(self, number: int, inputs: list[Tensor]) -> list[Tensor]:
        outputs: list[Tensor] = run_program(self._handles[number], inputs, None)
        return outputs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return _call_outside_the_graph(self, args, kwargs)
        quick = self._quick_call
        if quick is not None and not kwargs and (out := quick(args)) is not None:
            return out
        inputs = self._lowered.signature.flatten(args, kwargs)
        self._lowered.signature.refuse_overlap(inputs)
        return self._lowered.run(self._run_part, self._tensors, inputs)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Runs the program a few times, a node at a time, and gives each node's median time."""
        runs: list[list[tuple[str, str, float]]] = []

        def run_part(number: int, inputs: list[Tensor]) -> list[Tensor]:
            outputs, *columns = ops._profile_program(self._handles[number], inputs)
            runs[-1] += zip(*columns, strict=True)
            return list(outputs)

        for _ in range(5):
            inputs = [x.detach().clone() for x in self._lowered.signature.flatten(args, kwargs)]
            runs.append([])
            start = time.perf_counter()
            self._lowered.run(run_part, self._tensors, inputs)
            if self.fallbacks:
                rest = time.perf_counter() - start - sum(seconds for *_, seconds in runs[-1])
                runs[-1].append((", ".join(self.fallbacks), "PyTorch", rest))
        medians = [
            sorted(times, key=lambda each: each[2])[len(runs) // 2]
            for times in zip(*runs, strict=False)
        ]
        total = sum(seconds for *_, seconds in medians)
        return Profile(NodeTime(name, kind, taken, taken / total) for name, kind, taken in medians)

    def describe(self) -> str:
        """The inputs, outputs and nodes with their sizes, as `opsmith inspect` prints them."""
        return "\n".join(ops._describe_program(handle) for handle in self._handles)

    def save(self, path: FilePath) -> None:
        """Writes one file, which `opsmith.load` and C++ open on any machine. It includes the deltas
        so far, and the later ones apply to it too."""
        self._lowered.check_can_be_saved()
        ops._save_program(self._handles[0], os.fsencode(path))

    def __repr__(self) -> str:
        arguments = list(self._lowered.signature.arguments)
        return f"Program(arguments={arguments}, fallbacks={self.fallbacks})"

    def __deepcopy__(self, _: Any) -> "Program":
        # Only a program that has been saved or loaded can take a delta, and so ever change.
        return (
            _from_bytes(*self.__reduce__()[1]) if ops._program_revision(self._handles[0]) else self
        )

    def __reduce__(self) -> tuple[Any, ...]:
        with tempfile.TemporaryDirectory() as folder:
            self.save(path := Path(folder, "program"))
            return _from_bytes, (path.read_bytes(),)


def tables_of(handle: Tensor) -> list[dict[str, Any]]:
    """The fields of each of a native program's tables."""
    defaults = {"type": "int8", "id_count": None, "keyed": False, "automatic_range": False}
    return [defaults | table for table in json.loads(ops._program_tables(handle))["tables"]]


@breaks_the_graph
def _call_outside_the_graph(program: Program, args: Any, kwargs: Any) -> Any:
    return program(*args, **kwargs)


def _from_bytes(contents: bytes) -> Program:
    """Pickles name this function, so it keeps its module and name."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "program")).write_bytes(contents)
        return load(path)


def load(
    path: FilePath,
    *,
    tables: Literal["memory", "mapped", "disk"] = "memory",
    cache_bytes: int = 256 << 20,
) -> Program:
    """Opens a saved program. It runs no code from the file, and needs none of the model's.

    A program that was built in C++ takes its inputs by position or by name. It returns its one
    output, or a tuple of several.

    Args:
        tables: Where its embedding tables are to be. Opening takes no time that grows with them,
            unless they go to memory.
        cache_bytes: How much of tables on disk to keep in memory.
    """
    with torch.inference_mode(False):
        handle = ops._load_program(os.fsencode(path), tables, cache_bytes)
    notes, names, count, _ = ops._program_interface(handle)
    tensor = {"kind": "tensor"}
    if notes.startswith('{"positional":'):
        signature = Signature(**json.loads(notes))
    else:
        names = [
            name if name and names.count(name) == 1 else f"input {i}"
            for i, name in enumerate(names)
        ]
        results = (
            tensor
            if count == 1
            else {"kind": "tuple", "context": None, "children": [tensor] * count}
        )
        signature = Signature(names, len(names), dict.fromkeys(names, tensor), results, [])
    return Program(Lowered(signature, [], {}), [handle], {})
