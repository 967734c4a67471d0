"""Runs CPU-side data preparation on several cores.

Workers are forked, as those of PyTorch's `DataLoader` are: they inherit the corpus and the imported
libraries, and only results are pickled. They must not use CUDA, and should return arrays, not tensors.
"""

import gc
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import wait
from typing import Any, TypeVar

import torch
from threadpoolctl import threadpool_limits

from edgevox_trainer.progress import track_progress

Item = TypeVar("Item")
Output = TypeVar("Output")

CHUNKS_PER_JOB = 6  # balances the load; each chunk repeats its setup, such as opening a model

_task: Callable[[int], Any]  # set in each worker


def map_in_processes(
    function: Callable[[Item], Output], items: Sequence[Item], jobs: int, description: str
) -> Iterator[Output]:
    """Yields `function(item)` for each item in order, computed by up to `jobs` processes."""
    # A daemonic process, such as a Dask worker, cannot have children.
    if min(jobs, len(items)) <= 1 or multiprocessing.current_process().daemon:
        yield from map(function, track_progress(items, description))
        return
    with ProcessPoolExecutor(
        min(jobs, len(items)),
        multiprocessing.get_context("fork"),
        initializer=_initialize_worker,
        initargs=(lambda index: function(items[index]),),
    ) as pool:
        outputs = pool.map(_run_task, range(len(items)))
        try:
            yield from (next(outputs) for _ in track_progress(items, description))
        finally:
            pool.shutdown(cancel_futures=True)


def map_chunks(
    function: Callable[[Sequence[Item]], Iterable[Output]], items: Sequence[Item], jobs: int, description: str
) -> list[Output]:
    """Returns `list(function(items))`, for a function that treats each item independently."""
    if jobs == 1:
        return list(function(items))
    size = len(items) // (CHUNKS_PER_JOB * jobs) + 1
    chunks = [items[start : start + size] for start in range(0, len(items), size)]
    outputs = map_in_processes(lambda chunk: list(function(chunk)), chunks, jobs, description)
    return [output for chunk in outputs for output in chunk]


def limit_threads(count: int) -> None:
    """Limits this process's thread pools. They spin while waiting, which stalls them on a busy machine."""
    count = min(count, torch.get_num_threads())
    torch.set_num_threads(count)
    threadpool_limits(count)


def _initialize_worker(task: Callable[[int], Any]) -> None:
    global _task
    _task = task
    gc.freeze()  # Collecting the parent's CUDA objects would crash a forked process.
    limit_threads(1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """An orphaned worker would hold the inherited workspace lock, and block the resumed run."""
    if parent := multiprocessing.parent_process():
        wait([parent.sentinel])
        os._exit(1)


def _run_task(index: int) -> Any:
    return _task(index)
