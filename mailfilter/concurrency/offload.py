"""Runs work on large messages outside the event loop, so that it does not block other connections."""

import asyncio
from bisect import bisect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

# Below this size in bytes, even a hostile message takes milliseconds, and a thread would cost more than it saves.
MIN_OFFLOAD_SIZE = 128 << 10

# Each size class has one thread, so that no message queues behind much larger ones. More threads would gain nothing:
# this work holds the GIL, and the event loop would contend for it with every thread.
_SIZE_CLASS_BOUNDS = (512 << 10, 4 << 20)
# The threads start on first use, which is after the fork.
_executors = [ThreadPoolExecutor(1) for _ in range(len(_SIZE_CLASS_BOUNDS) + 1)]


async def run_offloaded[T](function: Callable[[bytes], T], raw: bytes) -> T:
    if len(raw) < MIN_OFFLOAD_SIZE:
        return function(raw)
    executor = _executors[bisect(_SIZE_CLASS_BOUNDS, len(raw))]
    return await asyncio.get_running_loop().run_in_executor(executor, function, raw)
