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
_PATIENCE = 180


def on_threads(size, body):
    name = secrets.token_hex(8)

    def rank(number):
        return body(opsmith.Communicator.on_host(name, number, size, timeout=60))

    with concurrent.futures.ThreadPoolExecutor(size) as threads:
        return list(threads.map(rank, range(size)))


def _rank(body, rank, size, folder, arguments, enter, backend, parent):
    torch.set_num_threads(1)
    try:
        os.environ["GLOO_SOCKET_IFNAME"] = enter(rank) if enter else "lo"
        distributed.init_process_group(
            backend, f"file://{folder}/store", rank=rank, world_size=size
        )
        result = body(rank, *arguments)
    except BaseException:
        torch.save(AssertionError(f"rank {rank}: {traceback.format_exc()}"), f"{folder}/{rank}")
    else:
        torch.save(result, f"{folder}/{rank}")
        # Gloo fails in a rank that is still connecting or receiving when another one exits.
        parent.send("finished")
        time.sleep(_PATIENCE)
    os._exit(0)


def on_processes(size, body, *arguments, enter=None, backend="gloo"):
    """Returns each `body(rank, *arguments)`, or None for a rank that died."""
    with tempfile.TemporaryDirectory() as folder:
        ranks, reports = [], []
        for rank in range(size):
            report, parent = _PROCESSES.Pipe(duplex=False)
            given = (body, rank, size, folder, arguments, enter, backend, parent)
            ranks.append(_PROCESSES.Process(target=_rank, args=given))
            ranks[-1].start()
            reports.append(report)
            parent.close()  # So that a rank's death ends its pipe.
        deadline = time.monotonic() + _PATIENCE
        hung = [not report.poll(max(deadline - time.monotonic(), 0)) for report in reports]
        for process in ranks:
            process.kill()
            process.join()
        paths = [f"{folder}/{rank}" for rank in range(size)]
        results = [torch.load(p, weights_only=False) if os.path.exists(p) else None for p in paths]
    for result in results:
        if isinstance(result, AssertionError):
            raise result
    assert not any(hung)
    return results


def error_of(call):
    try:
        call()
    except (RuntimeError, ValueError) as error:
        return str(error)
    return "nothing was raised"
