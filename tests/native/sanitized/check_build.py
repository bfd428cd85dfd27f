"""A pytest plug-in that refuses to start unless this process and its workers have the sanitised extension."""

import ctypes
import os

from headrace.backends.cpu import _native
from headrace.core.children import start_child


def main(_):
    """Only the sanitised build puts a matrix between poisoned guards."""
    assert _native.__file__ == os.environ["HEADRACE_SANITIZED"]
    format = _native.Format(_native.Number.float32, _native.Number.float16, 32, _native.Offsets.none, False)
    packed = _native.Matrix(_native.Arena(1 << 20), format, 3, 5, []).bytes()
    edges = [ctypes.c_void_p(packed.ctypes.data + offset) for offset in (-1, 0, len(packed) - 1, len(packed))]
    assert list(map(ctypes.CDLL(None)["__asan_address_is_poisoned"], edges)) == [1, 0, 0, 1]


def pytest_sessionstart():
    main("")
    assert start_child(__name__, "", ()).wait() == 0
