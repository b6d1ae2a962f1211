"""Runs the parsing that waits for a decoder process, in separate queues for images and for PDF files.

Ordinary mail often has an image, so that queue's timeout is short, and the image is then left unread. A PDF may be a
scam's whole content, so it is never left unread: that queue's timeout raises OverloadedError, which defers the message.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from mailfilter.concurrency.blocking import BlockingPolicy, WouldBlock, call_with_blocking_policy
from mailfilter.concurrency.offload import run_offloaded
from mailfilter.errors import OverloadedError

# For each queue. A thread waits for its own decoder process, so with two, one file that hangs delays no other.
THREAD_COUNT = 2
# In seconds. A message queues twice if `domain_blocklists` is set, and Postfix waits 100 s for a proxy.
IMAGE_QUEUE_TIMEOUT, PDF_QUEUE_TIMEOUT = 0.3, 20.0


class DecodingQueues:
    """`report_fault` is called with a kind and a text."""

    def __init__(self, report_fault: Callable[[str, str], None]) -> None:
        self._report_fault = report_fault
        self._image_executor = ThreadPoolExecutor(THREAD_COUNT)
        self._pdf_executor = ThreadPoolExecutor(THREAD_COUNT)

    async def run_parser[T](self, raw: bytes, parse: Callable[[], T], *, can_defer: bool) -> T:
        """Call `parse`, which parses `raw`. Unless `can_defer`, the PDF queue has no timeout."""

        async def run_unqueued(policy: BlockingPolicy) -> T:
            return await run_offloaded(lambda _: call_with_blocking_policy(policy, parse), raw)

        # Each handler is left before the next wait, because its traceback references copies of the message.
        try:
            return await run_unqueued("raise")
        except WouldBlock as error:
            has_only_images = error.is_optional
        if has_only_images:
            try:
                try:
                    return await _run_queued(self._image_executor, "wait_optional", parse, IMAGE_QUEUE_TIMEOUT)
                except OverloadedError:
                    self._report_fault("limit", "a message's images were not read: the decoders are overloaded")
                return await run_unqueued("skip_optional")
            except WouldBlock:
                pass  # the content of a PDF has left the cache
        return await _run_queued(self._pdf_executor, "wait", parse, PDF_QUEUE_TIMEOUT if can_defer else None)


async def _run_queued[T](
    executor: ThreadPoolExecutor, policy: BlockingPolicy, parse: Callable[[], T], queue_timeout: float | None
) -> T:
    """Raise OverloadedError if no thread has started `parse` after `queue_timeout` seconds."""
    job = executor.submit(partial(call_with_blocking_policy, policy, parse))
    result = asyncio.wrap_future(job)
    await asyncio.wait([result], timeout=queue_timeout)
    if job.cancel():
        raise OverloadedError("the PDF and image decoders are overloaded")
    return await result
