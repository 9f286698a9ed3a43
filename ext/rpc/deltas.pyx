"""Encodes a tablet's times by their differences."""

from libc.stdint cimport uint8_t, uint64_t

from iotpool._core.columns.column cimport address
from iotpool._core.tsfile.encodings cimport DELTAS_A_BLOCK, put_deltas

import numpy as np


def encode_deltas(bytes times not None):
    """Big-endian 64-bit integers in the server's TS_2DIFF encoding, which is lossless for them."""
    words = np.frombuffer(times, ">u8").astype(np.uint64)
    cdef Py_ssize_t count = len(words)
    # A block's header takes 24 bytes, and the bit writer may store a word past its end.
    encoded = np.empty(8 * count + 24 * (count // DELTAS_A_BLOCK + 2), np.uint8)
    start = <uint8_t*>address(encoded)
    return encoded[:put_deltas(start, <const uint64_t*>address(words), count, True) - start].tobytes()
