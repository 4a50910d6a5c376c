"""Checks each AArch64 GEMM inner loop of a build: no spills, and near the peak in llvm-mca.

The peak is the same multiply-adds alone, on the same model of a core.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

LEAST_SHARE = 0.8
CORES = {
    "neon": ["neoverse-n1", "neoverse-v2"],
    "neondot": ["neoverse-n1", "neoverse-v2"],
    "neoni8mm": ["neoverse-n2", "neoverse-v2"],
}
# The tallest and widest tile of each kind.
KERNELS = {
    "float32": r"multiply_tiles<.*FloatStep<.*, float>, 6, 4, false>",
    "float64": r"multiply_tiles<.*FloatStep<.*, double>, 6, 4, false>",
    "int8": r"multiply_tiles<.*(Halves|Quads)Step<[^,]*>, 6, 4, false>",
    "int4": r"multiply_tiles<.*(Nibbles|Quads)Step<[^,]*>, 6, 4, true>",
}
PRODUCT = re.compile(r"(fmla|smlal2?|sdot|smmla)\s")


def functions(folder: Path) -> Iterator[tuple[str, str]]:
    command = ["aarch64-linux-gnu-objdump", "-dC", "--no-show-raw-insn"]
    text = subprocess.check_output([*command, *folder.glob("*.o")], text=True)
    yield from re.findall(r"^[0-9a-f]+ <(.*)>:\n((?:.+\n)+)", text, re.MULTILINE)


def inner_loop(body: str) -> list[str]:
    """Of the loops with no branch inside, the one with the most products."""
    code = {
        int(address, 16): text for address, text in re.findall(r"(?m)^ *([0-9a-f]+):\t(.*)", body)
    }
    jumps = {
        address: int(found[1], 16)
        for address, text in code.items()
        if (found := re.match(r"(?:b|b\.\w+|[ct]bn?z)\s.*?\b([0-9a-f]+) <", text))
    }
    loops = [
        [text for address, text in code.items() if start <= address < end] + ["b.ne ."]
        for end, start in jumps.items()
        if start < end and not any(start <= other < end for other in jumps)
    ]
    return max(loops, key=lambda loop: sum(map(bool, map(PRODUCT.match, loop))))


def cycles(loop: list[str], core: str) -> int:
    command = ["llvm-mca-19", "-mtriple=aarch64", f"-mcpu={core}", "-iterations=200"]
    report = subprocess.check_output(command, input="\n".join(loop), text=True)
    return int(re.findall(r"Total Cycles:\s*(\d+)", report)[0])


def main() -> int:
    failed = False
    for level, cores in CORES.items():
        found = list(functions(Path(sys.argv[1], f"CMakeFiles/opsmith_{level}.dir/Unity")))
        measured = 0
        for kernel, pattern in KERNELS.items():
            for loop in (inner_loop(body) for name, body in found if re.search(pattern, name)):
                products = list(filter(PRODUCT.match, loop))
                spills = sum(bool(re.search(r"\b[qd]\d+.*\[sp", line)) for line in loop)
                shares = {core: cycles(products, core) / cycles(loop, core) for core in cores}
                figures = "  ".join(f"{core} {share:.2f}" for core, share in shares.items())
                print(f"{level:9} {kernel:13} {spills} spills  {figures}")
                failed |= spills > 0 or min(shares.values()) < LEAST_SHARE
                measured += 1
        failed |= measured < (len(KERNELS) if level == "neon" else 2)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
