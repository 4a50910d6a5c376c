"""Runs a function on each rank of a group."""

import concurrent.futures
import multiprocessing
import os
import secrets
import tempfile
import time
import traceback

import torch
from torch import distributed

import opsmith

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["opsmith"])


def on_threads(size, body):
    name = secrets.token_hex(8)

    def rank(number):
        return body(opsmith.Communicator.on_host(name, number, size, timeout=60))

    with concurrent.futures.ThreadPoolExecutor(size) as threads:
        return list(threads.map(rank, range(size)))


def _rank(body, rank, size, folder, arguments, enter):
    torch.set_num_threads(1)
    try:
        os.environ["GLOO_SOCKET_IFNAME"] = enter(rank) if enter else "lo"
        distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
        result = body(rank, *arguments)
    except BaseException:
        result = AssertionError(f"rank {rank}: {traceback.format_exc()}")
    torch.save(result, f"{folder}/{rank}")
    os._exit(0)


def on_processes(size, body, *arguments, enter=None):
    """Returns each `body(rank, *arguments)`, or None for a rank that died."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            _PROCESSES.Process(target=_rank, args=(body, rank, size, folder, arguments, enter))
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + 180
        for process in ranks:
            process.join(max(deadline - time.monotonic(), 0))
        hung = [process for process in ranks if process.is_alive()]
        for process in hung:
            process.kill()
        paths = [f"{folder}/{rank}" for rank in range(size)]
        results = [torch.load(p, weights_only=False) if os.path.exists(p) else None for p in paths]
    for result in results:
        if isinstance(result, AssertionError):
            raise result
    assert not hung
    return results


def error_of(call):
    try:
        call()
    except (RuntimeError, ValueError) as error:
        return str(error)
    return "nothing was raised"
