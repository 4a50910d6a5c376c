"""GPT-2 split among ranks, with a paged KV cache and a beam search that forks by block copy.

torchrun --nproc-per-node 2 examples/tensor_parallel_gpt2.py --prompt "The kernel was"
"""

import argparse
import os
import time
from typing import Any

import torch
import transformers
from torch import Tensor, distributed
from torch.nn import functional

import opsmith
from opsmith.nn import ColumnParallelLinear, RowParallelLinear

BLOCK_SIZE = 16


class Pages:
    """Which blocks of the caches each beam has. Beams share their full blocks."""

    def __init__(self, beams: int, most_tokens: int) -> None:
        # With a block more for each beam, a fork never copies onto one that is still read.
        self.blocks = beams * (most_tokens // BLOCK_SIZE + 2)
        self.tables: list[list[int]] = [[]]
        self.length = 0

    def _free(self) -> list[int]:
        return sorted(set(range(self.blocks)).difference(*self.tables))

    def append(self, tokens: int) -> Tensor:
        """Makes room in each beam, and returns the slots."""
        free, places = self._free(), torch.arange(self.length, self.length + tokens)
        self.length += tokens
        for table in self.tables:
            while len(table) * BLOCK_SIZE < self.length:
                table.append(free.pop())
        blocks = torch.tensor(self.tables)[:, places // BLOCK_SIZE]
        return (blocks * BLOCK_SIZE + places % BLOCK_SIZE).flatten()

    def fork(self, parents: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Returns block_copy's indices: a parent's further children each need its open block."""
        free, old = self._free(), self.tables
        self.tables = [list(old[parent]) for parent in parents]
        sources, destinations, ends = [], [], []
        for parent in set(parents) if self.length % BLOCK_SIZE else ():
            for child in [i for i, each in enumerate(parents) if each == parent][1:]:
                self.tables[child][-1] = free.pop()
                destinations.append(self.tables[child][-1])
            sources.append(old[parent][-1])
            ends.append(len(destinations))
        return (
            torch.tensor(sources).int(),
            torch.tensor(destinations).int(),
            torch.tensor(ends).int(),
        )


class Layer:
    def __init__(self, stock: Any, communicator: opsmith.Communicator, weights: str) -> None:
        if stock.attn.num_heads % communicator.size:
            raise ValueError(
                f"{stock.attn.num_heads} heads do not divide by {communicator.size} ranks"
            )
        self.head_shape = (stock.attn.num_heads // communicator.size, stock.attn.head_dim)
        self.norms, self.activation = (stock.ln_1, stock.ln_2), stock.mlp.act
        self.qkv = ColumnParallelLinear.from_float(
            stock.attn.c_attn, communicator, weights, parts=3
        )
        self.mix = RowParallelLinear.from_float(stock.attn.c_proj, communicator, weights)
        self.up = ColumnParallelLinear.from_float(stock.mlp.c_fc, communicator, weights)
        self.down = RowParallelLinear.from_float(stock.mlp.c_proj, communicator, weights)

    def __call__(
        self, x: Tensor, cache: Tensor, slots: Tensor, tables: Tensor, lengths: Tensor
    ) -> Tensor:
        query, keys, values = (
            self.qkv(self.norms[0](x)).unflatten(1, (3, *self.head_shape)).unbind(1)
        )
        opsmith.write_kv_cache(keys, values, cache[0], cache[1], slots)
        attended = opsmith.paged_attention(query, cache[0], cache[1], tables, lengths)
        x = self.mix.forward(attended.flatten(1), residual=x)
        return self.down.forward(self.activation(self.up(self.norms[1](x))), residual=x)


class Model:
    def __init__(self, stock: Any, communicator: opsmith.Communicator, weights: str) -> None:
        self.body, self.vocabulary = stock.transformer, stock.config.vocab_size
        self.layers = [Layer(block, communicator, weights) for block in self.body.h]
        head = torch.nn.Linear(1, 1, bias=False)
        padded = functional.pad(
            stock.lm_head.weight, (0, 0, 0, -self.vocabulary % communicator.size)
        )
        head.weight = torch.nn.Parameter(padded)
        self.head = ColumnParallelLinear.from_float(head, communicator, weights, gather_output=True)

    def step(self, tokens: Tensor, pages: Pages, caches: Tensor) -> Tensor:
        """Appends `[beams, count]` tokens, and returns each beam's next log-probabilities."""
        beams, count = tokens.shape
        slots = pages.append(count)
        # Each token attends as a sequence of its own, which makes a prompt causal.
        positions = torch.arange(pages.length - count, pages.length).repeat(beams)
        tables = torch.tensor(pages.tables).repeat_interleave(count, 0)
        x = self.body.wte(tokens.flatten()) + self.body.wpe(positions)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, cache, slots, tables, positions + 1)
        logits = self.head.forward(self.body.ln_f(x[count - 1 :: count]))
        return logits[:, : self.vocabulary].log_softmax(1)

    @torch.inference_mode()
    def generate(self, prompt: Tensor, new_tokens: int, beams: int, end: int) -> Tensor:
        """The best beam of exactly that many new tokens. Every rank takes the same decisions."""
        pages = Pages(beams, len(prompt) + new_tokens)
        caches = torch.empty(
            len(self.layers), 2, pages.blocks, BLOCK_SIZE, *self.layers[0].head_shape
        )
        texts = tokens = prompt[None]
        scores = torch.zeros(1)
        for _ in range(new_tokens):
            candidates = self.step(tokens, pages, caches) + scores[:, None]
            candidates[:, end] = -torch.inf
            scores, best = candidates.flatten().topk(beams)
            parents, tokens = best // self.vocabulary, best[:, None] % self.vocabulary
            texts = torch.cat([texts[parents], tokens], dim=1)
            copies = pages.fork(parents.tolist())
            for key_cache, value_cache in caches:
                opsmith.block_copy(key_cache, value_cache, *copies)
        return texts[0]


def stock_text(stock: Any, prompt: Tensor, new_tokens: int, beams: int, end: int) -> Tensor:
    texts: Tensor = stock.generate(
        prompt[None],
        attention_mask=torch.ones(1, len(prompt)),
        min_new_tokens=new_tokens,
        max_new_tokens=new_tokens,
        num_beams=beams,
        do_sample=False,
        pad_token_id=end,
    )
    return texts[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai-community/gpt2", help="a name or a folder")
    parser.add_argument("--prompt", default="The fastest way to multiply two matrices is")
    parser.add_argument("--tokens", type=int, default=48, help="how many to generate")
    parser.add_argument("--beams", type=int, default=4)
    parser.add_argument("--weights", default="float32", help="a format, such as bfloat16 or int8")
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        distributed.init_process_group("gloo")
    communicator = opsmith.Communicator()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
        stock = transformers.GPT2LMHeadModel.from_pretrained(arguments.model, dtype=torch.float32)
        model = Model(stock, communicator, arguments.weights)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    prompt = torch.tensor(tokenizer(arguments.prompt).input_ids or [tokenizer.bos_token_id])
    room = stock.config.n_positions - len(prompt)
    if not 1 <= arguments.tokens <= room or arguments.beams < 1:
        parser.error(f"--tokens must be from 1 to {room} after this prompt, and --beams at least 1")

    job = (prompt, arguments.tokens, arguments.beams, tokenizer.eos_token_id)
    communicator.all_reduce(torch.zeros(1))  # So that no rank's loading is timed.
    start = time.perf_counter()
    text = model.generate(*job)
    rate = arguments.tokens / (time.perf_counter() - start)
    if communicator.rank == 0:
        print(tokenizer.decode(text))
        threads = torch.get_num_threads() * communicator.size
        print(f"\nopsmith, {communicator.size} ranks: {rate:.1f} tokens/s")
        torch.set_num_threads(threads)
        start = time.perf_counter()
        same = torch.equal(stock_text(stock, *job), text)
        rate = arguments.tokens / (time.perf_counter() - start)
        print(f"transformers, {threads} threads: {rate:.1f} tokens/s")
        print("The texts are the same." if same else "The texts differ.")
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
