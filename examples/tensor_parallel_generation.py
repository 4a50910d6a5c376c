"""Generates text with a language model that is split among ranks, on one host or on several.

torchrun --nproc-per-node 2 examples/tensor_parallel_generation.py --prompt "The kernel was"
"""

import argparse
import os
import time

from torch import distributed

import opsmith


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="The fastest way to multiply two matrices is")
    parser.add_argument("--tokens", type=int, default=48, help="the most to generate")
    parser.add_argument("--weights", help="a format, such as int8 or int4")
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        distributed.init_process_group("gloo")
    communicator = opsmith.Communicator()

    # Every rank makes the same calls, and gets the same text.
    lm = opsmith.LanguageModel.load(arguments.model, arguments.weights, communicator=communicator)
    times = []
    for piece in lm.stream(arguments.prompt, arguments.tokens):
        times.append(time.perf_counter())
        if communicator.rank == 0:
            print(piece, end="", flush=True)
    if communicator.rank == 0 and len(times) > 1:
        rate = (len(times) - 1) / (times[-1] - times[0])
        print(f"\n\n{communicator.size} ranks: {rate:.1f} tokens/s")
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
