"""Runs test code in processes of its own, so that a hang is a failure and nothing outlives the test."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import socket
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

FORK = multiprocessing.get_context("fork")


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def run_forked(*functions, timeout=90):
    """Runs each function in a forked child, all at once, and returns their results. Fails if any of them does."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(index)) for index in range(len(functions))]
        children = [FORK.Process(target=_keep_outcome, args=pair) for pair in zip(functions, paths, strict=True)]
        for child in children:
            child.start()
        deadline = time.monotonic() + timeout
        try:
            while any(child.exitcode is None for child in children) and time.monotonic() < deadline:
                if any(child.exitcode for child in children):
                    break
                time.sleep(0.01)
            codes = [child.exitcode for child in children]
        finally:
            for child in children:  # Each leads a process group, which holds the workers that it started.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.join()
        outcomes = [pickle.loads(path.read_bytes()) if path.exists() else (None, None) for path in paths]
    if errors := [error for _, error in outcomes if error]:
        pytest.fail("\n".join(errors), pytrace=False)
    assert codes == [0] * len(children), f"exit codes {codes}; None is a hang"
    return [result for result, _ in outcomes]


def run_ranks(function, ranks=2, timeout=90):
    """Calls `function(rank)` in each process of a gloo group on loopback, and returns the results."""
    port = free_port()

    def member(rank):
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=ranks)
        result = function(rank)
        dist.barrier()
        return result

    return run_forked(*(lambda rank=rank: member(rank) for rank in range(ranks)), timeout=timeout)


def _keep_outcome(function, path):
    os.setpgid(0, 0)
    torch.set_num_threads(1)  # OpenMP's threads don't survive a fork.
    try:
        path.write_bytes(pickle.dumps((function(), None)))
    except BaseException:
        path.write_bytes(pickle.dumps((None, traceback.format_exc()[-6000:])))
        os._exit(1)
