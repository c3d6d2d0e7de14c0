"""Lets Ctrl-C, or any other signal whose handler raises, end a long kernel.

Python runs handlers on its main thread alone, and only between its own instructions. So a long call from that thread
runs on another one, while the main thread waits where a handler can run.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

LONG = 1 << 32  # multiply-adds to a thread: about a tenth of a second, beside which starting threads costs little


def guard(kernel: Callable[..., int], work: int) -> Callable[..., int]:
    """Takes the kernel's arguments. Its last is None, or the address of an int that ends it early once it is set."""
    return kernel if work < LONG else functools.partial(_interruptibly, kernel)


def _interruptibly(kernel: Callable[..., int], *arguments: int | None) -> int:
    if threading.current_thread() is not threading.main_thread():
        return kernel(*arguments)
    stop = ctypes.c_int(0)
    with ThreadPoolExecutor(1, "attentile") as pool:  # its end waits for the kernel, which writes to our tensors
        try:
            result = pool.submit(kernel, *arguments[:-1], ctypes.addressof(stop))
            while not wait([result], 0.05).done:  # a signal that another thread takes does not end a wait
                pass
            return result.result()
        finally:
            stop.value = 1
