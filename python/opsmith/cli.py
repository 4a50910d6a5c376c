"""The `opsmith` command."""

import argparse
import json
import sys
from collections.abc import Sequence

from opsmith import bench, cases, gpu, info, load
from opsmith._language import command as generate


def _print_info(arguments: argparse.Namespace) -> None:
    facts = info()
    if arguments.json:
        print(json.dumps(facts, indent=2))
        return
    print(f"opsmith          {facts['version']}")
    print(f"PyTorch          {facts['torch']}")
    print(f"FBGEMM           {facts['fbgemm'] or 'none'}")
    if facts["fbgemm_problem"]:
        print(f"  {facts['fbgemm_problem']}")
    print(f"instruction set  {facts['isa']} (available: {', '.join(facts['available_isas'])})")
    print(f"threads          {facts['threads']}")
    print(f"GPU packs        {', '.join(facts['packs']) or 'none'}")
    for pack in gpu.packs():
        print(f"  {pack.folder}" + (f" cannot be used: {pack.problem}" if pack.problem else ""))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="opsmith")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    info_parser = commands.add_parser("info", help="show the version and the kernels in use")
    info_parser.add_argument("--json", action="store_true", help="print JSON")
    info_parser.set_defaults(run=_print_info)
    inspect_parser = commands.add_parser("inspect", help="show a saved program's inputs and nodes")
    inspect_parser.add_argument("file")
    inspect_parser.set_defaults(run=lambda given: print(load(given.file).describe(), end=""))
    generate_parser = commands.add_parser("generate", help="run a language model")
    generate.add_arguments(generate_parser)
    bench.add_arguments(commands.add_parser("bench", help="measure speed beside other libraries"))
    cases.add_arguments(commands.add_parser("cases", help="run a file of ATB's operator cases"))
    words = sys.argv[1:] if argv is None else list(argv)
    # Only this way of parsing finds a prompt that follows an option, and it takes no subcommands.
    if words[:1] == ["generate"]:
        arguments = generate_parser.parse_intermixed_args(words[1:])
    else:
        arguments = parser.parse_args(words)
    try:
        status: int | None = arguments.run(arguments)
    except (OSError, RuntimeError, ValueError) as error:
        print(f"opsmith: {error}", file=sys.stderr)
        return 1
    return status or 0
