"""Settings of the whole process, which only `serve` may change. A host's process is left to the host."""

import contextlib
import gc
import sys

from llmgate.config.settings import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


def tune_process() -> None:
    # The collector need not keep rescanning what was imported. Without these, a request costs 30% more CPU.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    if sys.platform == "linux":
        # Or glibc hands the pages of each large body back to the kernel, and faults them in again for the next.
        # That costs a 400 KB request up to 40% more CPU. Both figures are from docs/benchmarks.md.
        with contextlib.suppress(ImportError, OSError, AttributeError):
            import ctypes

            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, 8 * MIB)
            mallopt(_M_TRIM_THRESHOLD, 32 * MIB)


def raise_file_limit() -> None:
    """Each stream takes two sockets, and the usual soft limit is 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65536 if hard < 0 else min(hard, 1 << 20)), hard))
