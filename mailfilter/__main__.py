"""The entry point. `filter` and `train -` start once per message, so they first try a fast path to the daemon."""

import os
import sys


def main() -> int:
    # No large matrix is multiplied, and starting BLAS's threads costs more than scoring 100 messages.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    status = _run_fast_path(sys.argv[1:2], sys.argv[2:])
    if status is not None:
        # All output is flushed, and interpreter shutdown would take longer than the command did.
        os._exit(status)
    import gc

    is_batch = sys.argv[1:2] in (["classify"], ["train"])
    if is_batch:
        # Imports and examples allocate many objects and almost no cycles, so frequent collections are wasted.
        gc.set_threshold(50_000)
        # glibc returns freed memory to the kernel, and faults it in again for the next message, until a large block
        # has been freed (M_MMAP_THRESHOLD in mallopt(3)). This allocation is never accessed.
        bytes(8 << 20)
    from mailfilter.cli.main import run_cli

    status = run_cli()
    if is_batch:
        from contextlib import suppress

        for stream in sys.stdout, sys.stderr:
            with suppress(OSError):
                stream.flush()
        os._exit(status)
    return status


def _run_fast_path(command: list[str], arguments: list[str]) -> int | None:
    if command == ["filter"]:
        from mailfilter.client.filter import filter_message
        from mailfilter.client.flags import parse_simple_flags
        from mailfilter.config.sockets import FILTER_SETTINGS

        flags = parse_simple_flags(arguments, FILTER_SETTINGS)
        return None if flags is None else filter_message(flags.pop("home", None), flags.pop("for", ""), flags)
    if command == ["train"] and "-" in arguments:
        from mailfilter.client.train import train_through_daemon

        return train_through_daemon(arguments)
    return None


if __name__ == "__main__":
    raise SystemExit(main())
