"""`opsmith generate`."""

import argparse
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch

from opsmith._language.model import LanguageModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", help="a Hugging Face name or folder, a GGUF file, or a saved model"
    )
    parser.add_argument(
        "prompt", nargs="?", help="without one, each line that you type is a message"
    )
    parser.add_argument("--weights", metavar="FORMAT", help="such as int8 or int4")
    parser.add_argument(
        "--raw", action="store_true", help="continue the text, with no chat template"
    )
    parser.add_argument("--system", metavar="TEXT", help="the chat's system message")
    parser.add_argument(
        "--max-new-tokens",
        type=int,
        default=512,
        metavar="N",
        help="the longest answer (default: 512)",
    )
    parser.add_argument(
        "--temperature",
        type=float,
        default=0,
        metavar="T",
        help="above 0, tokens are drawn at random (default: 0)",
    )
    parser.add_argument("--top-k", type=int, metavar="K", help="draw among the K likeliest tokens")
    parser.add_argument(
        "--top-p",
        type=float,
        default=1,
        metavar="P",
        help="draw among the likeliest tokens whose chances add up to P",
    )
    parser.add_argument(
        "--min-p",
        type=float,
        default=0,
        metavar="P",
        help="draw among tokens at least P times as likely as the likeliest",
    )
    parser.add_argument(
        "--repetition-penalty",
        type=float,
        default=1,
        metavar="FACTOR",
        help="above 1, tokens that have occurred become less likely",
    )
    parser.add_argument("--seed", type=int, help="makes the draws repeatable")
    parser.add_argument(
        "--stop",
        action="append",
        default=[],
        metavar="TEXT",
        help="end an answer at this text; may be repeated",
    )
    parser.add_argument("--threads", type=int, metavar="N", help="by default, PyTorch's number")
    parser.set_defaults(run=run)


def _printable(text: str) -> str:
    """A model's words must not become commands to the terminal."""
    return "".join(c for c in text if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f"))


def _is_typed(given: argparse.Namespace) -> bool:
    """Someone at a terminal can try again, and would not want to lose the conversation."""
    return given.prompt is None and sys.stdin.isatty()


def _answer(model: LanguageModel, prompt: Any, given: argparse.Namespace) -> str:
    """Prints it as it comes. In a typed chat, Ctrl-C ends only the answer."""
    names = "temperature top_k top_p min_p repetition_penalty seed stop"
    options = {name: getattr(given, name) for name in names.split()}
    before = model.statistics().computed_tokens
    pieces, times, computed = [], [], 0
    stream = model.stream(prompt, _room_for(model, prompt, given.max_new_tokens), **options)
    start = time.perf_counter()
    try:
        for piece in stream:
            times.append(time.perf_counter())
            computed = computed or model.statistics().computed_tokens - before
            pieces.append(piece)
            print(_printable(piece), end="", flush=True)
    except KeyboardInterrupt:
        if not _is_typed(given):
            raise
    finally:
        print(flush=True)
    if times:
        report = f"{computed} tokens of prompt at {computed / (times[0] - start):.0f} tokens/s"
        if len(times) > 1:
            rate = (len(times) - 1) / (times[-1] - times[0])
            report += f", {len(times)} new at {rate:.1f} tokens/s"
        print(f"[{report}]", file=sys.stderr)
    return "".join(pieces)


def _room_for(model: LanguageModel, prompt: Any, wanted: int) -> int:
    """Near the end of the context, an answer is cut short instead of being refused."""
    limit = min(model.context_length, model.statistics().cache_tokens)
    room = limit + 1 - len(model._text.ids_of(prompt))
    return min(wanted, room) if room > 0 else wanted


def run(given: argparse.Namespace) -> int:
    if given.threads is not None:
        if given.threads < 1:
            raise ValueError(f"--threads must be at least 1, got {given.threads}")
        torch.set_num_threads(given.threads)
    try:
        model = LanguageModel.load(given.model, given.weights)
        if model.tokenizer is None:
            raise ValueError(f"{given.model} has no tokenizer, so it cannot read text")
        chats = not given.raw and model.tokenizer.chat_template is not None
        if given.system is not None and not chats:
            raise ValueError("--system needs a model with a chat template, and no --raw")
        messages = [] if given.system is None else [{"role": "system", "content": given.system}]
        for line in [given.prompt] if given.prompt is not None else _typed_lines():
            asked = [*messages, {"role": "user", "content": line}]
            try:
                answer = _answer(model, asked if chats else line, given)
                messages = [*asked, {"role": "assistant", "content": answer}]
            except (RuntimeError, ValueError) as error:
                if not _is_typed(given):
                    raise
                print(f"opsmith: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 0


def _typed_lines() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line
