"""Runs clang-tidy once on each source file of a build directory."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def choose_commands(build: Path) -> list[dict[str, str]]:
    """Kernels are compiled once per level, but their text is the same. Linting them at the widest
    level is enough, except for the small probe that is there to reach each vector header."""
    chosen = {}
    for command in json.loads((build / "compile_commands.json").read_text()):
        source = Path(command["file"])
        downloaded = build / "_deps" in source.parents
        if downloaded or "opsmith_wide" in command["output"]:
            continue
        chosen[command["output"] if "opsmith_probe" in command["output"] else source] = command
    return list(chosen.values())


def main() -> int:
    commands = choose_commands(Path(sys.argv[1]).resolve())
    with tempfile.TemporaryDirectory() as database:
        Path(database, "compile_commands.json").write_text(json.dumps(commands))

        def passes(source: str) -> bool:
            tidy = [
                str(Path(sys.executable).with_name("clang-tidy")),
                "--quiet",
                f"--config-file={ROOT / '.clang-tidy'}",
                "-p",
                database,
                source,
            ]
            result = subprocess.run(tidy, capture_output=True, text=True, cwd=ROOT)
            if result.returncode != 0:
                print(result.stdout, result.stderr)
            return result.returncode == 0

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            results = list(pool.map(passes, sorted({command["file"] for command in commands})))
    print(f"clang-tidy: {sum(results)} of {len(results)} units are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
