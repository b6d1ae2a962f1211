"""Makes glibc return freed memory to the operating system. With another C library, the functions do nothing."""

import ctypes

_LIBC = ctypes.CDLL(None)


def limit_heap() -> None:
    """Lower the malloc thresholds and use a single arena. See mallopt(3).

    By default, after one large message glibc retains blocks of up to 32 MB, in an arena per thread.
    """
    if mallopt := getattr(_LIBC, "mallopt", None):
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8
        mallopt(trim_threshold, 2 << 20)
        mallopt(mmap_threshold, 1 << 20)
        mallopt(arena_max, 1)


def trim_heap() -> None:
    """Release the free pages between allocated blocks. By default glibc releases only the top of the heap."""
    if malloc_trim := getattr(_LIBC, "malloc_trim", None):
        malloc_trim(ctypes.c_size_t(0))
