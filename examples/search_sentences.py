"""Embeds sentences with MiniLM as a compiled program, and finds those nearest to a question.

    pip install transformers
    python examples/search_sentences.py "How do I stop a loop early?" [--text FILE] [--save FILE]

It searches the lines of a UTF-8 text file, or else the sentences of Python's reference manual.
"""

import argparse
import re
import shlex
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim

import opsmith

LONGEST = 256


class SentenceEncoder(nn.Module):
    """The mean of a sentence's token vectors, scaled to a length of 1."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(name)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.model(input_ids, attention_mask).last_hidden_state
        return nn.functional.normalize((tokens * attention_mask[..., None]).sum(1))


def manual_sentences() -> list[str]:
    text = " ".join(" ".join(topics.values()).split())
    return sorted(set(re.findall(r"(?<=\. )[A-Z][\w ,;“”\"()'’-]{40,200}\.(?= )", text)))  # noqa: RUF001


def tokenized(tokenizer: Any, sentences: Sequence[str]) -> tuple[Tensor, Tensor]:
    tokens = tokenizer(
        sentences, padding=True, truncation=True, max_length=LONGEST, return_tensors="pt"
    )
    return tokens["input_ids"], tokens["attention_mask"]


def embed(encoder: Callable[..., Tensor], tokenizer: Any, sentences: Sequence[str]) -> Tensor:
    batches = (sentences[first : first + 32] for first in range(0, len(sentences), 32))
    return torch.cat([encoder(*tokenized(tokenizer, batch)) for batch in batches])


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("question")
    parser.add_argument("--text", type=Path, metavar="FILE", help="a sentence on each line")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--int8", action="store_true", help="multiply integers")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the program, for C++")
    arguments = parser.parse_args(argv)
    if arguments.save and not arguments.save.parent.is_dir():
        parser.error(f"cannot write {arguments.save}: there is no such folder")
    try:
        lines = (
            arguments.text.read_text("utf-8-sig").splitlines()
            if arguments.text
            else manual_sentences()
        )
    except (OSError, UnicodeError) as fault:
        parser.error(f"cannot read {arguments.text} as UTF-8 text: {fault}")
    # Sentences of like length share a batch, so that little of it is padding.
    if not (sentences := sorted(filter(None, map(str.strip, lines)), key=len)):
        parser.error(f"{arguments.text} has no sentences")

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = SentenceEncoder(arguments.model).eval()
    question = tokenized(tokenizer, [arguments.question])
    sizes = (Dim("batch"), Dim("length", max=LONGEST))
    options: dict[str, Any] = {"weights": "int8", "activations": "int8"} if arguments.int8 else {}
    program = opsmith.compile(model, question, dynamic_shapes=(sizes, sizes), **options)

    start = time.perf_counter()
    vectors = embed(program, tokenizer, sentences)
    print(f"Embedded {len(sentences)} sentences in {time.perf_counter() - start:.1f} s.")
    asked = program(*question)[0]
    distance = (asked - model(*question)[0]).norm()
    print(f"The question's vector is within {distance:.1g} of PyTorch's.\n")
    for score, number in zip(*(vectors @ asked).topk(min(5, len(sentences))), strict=True):
        print(f"{score:.2f}  {sentences[number]}")

    if arguments.save:
        program.save(arguments.save)
        lists = [",".join(map(str, x[0].tolist())) for x in question]
        print(f"\nThe vector begins {' '.join(f'{x:.6g}' for x in asked[:3])}. From C++:")
        print(shlex.join(["run_program", str(arguments.save), *lists]))


if __name__ == "__main__":
    main()
