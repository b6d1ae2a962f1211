"""Runs mailfilter in a fork of a server with preloaded modules, because imports dominate the time of a short run."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

_PRELOADED_MODULES = """
    mailfilter.client.filter tests.support.preloading pytest tests.support.forking
"""
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(_PRELOADED_MODULES.split())


def run_forked(argv, stdin, env, timeout):
    with tempfile.TemporaryDirectory() as output_directory:
        read_end, write_end = _context.Pipe(duplex=False)
        child = _context.Process(target=_run_child, args=(argv, env, os.getcwd(), read_end, output_directory))
        child.start()
        read_end.close()
        with write_end, suppress(BrokenPipeError), open(write_end.fileno(), "wb", closefd=False) as pipe:
            pipe.write(stdin)
        child.join(timeout)
        if child.exitcode is None:
            child.kill()
            raise subprocess.TimeoutExpired(argv, timeout)
        return subprocess.CompletedProcess(
            argv, child.exitcode, *(Path(output_directory, name).read_bytes() for name in "12")
        )


def _run_child(argv, env, working_directory, stdin, output_directory):
    from mailfilter.__main__ import main

    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(env)
    os.dup2(stdin.fileno(), 0)
    for descriptor in (1, 2):
        os.dup2(os.open(f"{output_directory}/{descriptor}", os.O_WRONLY | os.O_CREAT), descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.argv = argv
    status = 1
    try:
        status = main()
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)
