"""Saves a program of many operators in three ways. Run as a script, it loads and runs them."""

import re
import sys
from pathlib import Path

import torch
import torch._inductor.config
from torch.utils._pytree import tree_leaves, tree_map_only

import opsmith


def _tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class _Program(torch.nn.Module):
    """Takes the tensors of all the calls, and gives each call's results and destinations."""

    def __init__(self, folder, wanted=lambda name: True):
        super().__init__()
        calls = {name: call for name, call in torch.load(folder / "calls").items() if wanted(name)}
        self.inputs = lambda: tuple(t.clone() for t in _tensors_in(calls))
        self.names, self.steps = list(calls), []
        numbers = iter(range(len(_tensors_in(calls))))
        for name, arguments in calls.items():
            operator = getattr(torch.ops.opsmith, name).default
            written = [a.name for a in operator._schema.arguments if a.is_write]
            # A slice stands for the tensor with its number, since no argument is one.
            places = tree_map_only(torch.Tensor, lambda _: slice(next(numbers)), arguments)
            self.steps.append((operator, places, [key for key in written if key in arguments]))

    def outputs(self, tensors):
        def placed(value):
            if isinstance(value, list):
                return [placed(each) for each in value]
            return tensors[value.stop] if isinstance(value, slice) else value

        for operator, places, written in self.steps:
            arguments = {key: placed(value) for key, value in places.items()}
            results = _tensors_in(operator(**arguments))
            yield results + _tensors_in([arguments[key] for key in written])

    def forward(self, *tensors):
        return tuple(t for outputs in self.outputs(tensors) for t in outputs)

    def results_from(self, function):
        """What a saved form of it gives, by operator."""
        flat = iter(function(*self.inputs()))
        expected = zip(self.names, self.outputs(self.inputs()), strict=True)
        return {name: [next(flat) for _ in outputs] for name, outputs in expected}


def _traceable(name):
    """PyTorch's tracer refuses an optional result, and a list of optional tensors. Ours refuse it
    if they write to a list."""
    schema = getattr(torch.ops.opsmith, name).default._schema
    optional_result = any("Optional" in str(result.type) for result in schema.returns)
    return not optional_result and not re.search(r"Tensor(\?|\(.!\))\[\]", str(schema))


def save(folder):
    program, to_trace = _Program(folder), _Program(folder, _traceable)
    exported = torch.export.export(program, program.inputs())
    torch.export.save(exported, folder / "export.pt2")
    traced = torch.jit.trace(to_trace, to_trace.inputs(), check_trace=False)
    traced.save(folder / "trace.pt")
    from_export = program.results_from(exported.module())
    # Trying out the C++ compiler's vector extensions would take longer than all the rest.
    with torch._inductor.config.patch({"cpp.vec_isa_ok": True}):
        graph = exported.graph_module
        for node in graph.graph.nodes:
            # Inductor names the sizes that depend on data for itself.
            node.meta.pop("unbacked_bindings", None)
        compiled = torch._inductor.standalone_compile(
            graph, program.inputs(), dynamic_shapes="from_example_inputs"
        )
        compiled.save(path=str(folder / "inductor"))
    return {
        "export": from_export,
        "trace": to_trace.results_from(traced),
        "inductor": program.results_from(compiled),
    }


def load(folder):
    program, to_trace = _Program(folder), _Program(folder, _traceable)
    compiled = torch._inductor.CompiledArtifact.load(path=str(folder / "inductor"))
    return {
        "isa": opsmith.info()["isa"],
        "eager": program.results_from(program),
        "export": program.results_from(torch.export.load(folder / "export.pt2").module()),
        "trace": to_trace.results_from(torch.jit.load(folder / "trace.pt")),
        "inductor": program.results_from(compiled),
    }


if __name__ == "__main__":
    torch.save(load(Path(sys.argv[1])), Path(sys.argv[1], "results"))
