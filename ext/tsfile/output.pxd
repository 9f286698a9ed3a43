# The TsFile's variable-length numbers, its bit streams, and memory that grows without the GIL.

from libc.stdint cimport uint8_t, uint64_t
from libc.stdlib cimport realloc
from libc.string cimport memmove

from iotpool._core.common.bits cimport leading_zeros
from iotpool._core.common.buffer cimport put_byte, put_int64, put_text


cdef enum:
    MAX_UVAR = 5  # every count and size in a file fits 32 bits


cdef inline uint8_t* put_uvar(uint8_t* out, size_t value) noexcept nogil:
    while value > 0x7F:
        out = put_byte(out, value & 0x7F | 0x80)
        value >>= 7
    return put_byte(out, value)


cdef inline Py_ssize_t uvar_size(size_t value) noexcept nogil:
    return (70 - leading_zeros(value | 1)) // 7


cdef inline uint8_t* fill_gap(uint8_t* gap, size_t guess, size_t size, uint8_t* end) noexcept nogil:
    """Writes ``size`` where room was left for ``guess``, and moves what follows if it must."""
    cdef uint8_t* rest = gap + uvar_size(guess)
    cdef Py_ssize_t shift = uvar_size(size) - uvar_size(guess)
    if shift:
        memmove(rest + shift, rest, end - rest)
    put_uvar(gap, size)
    return end + shift


cdef inline uint8_t* put_str(uint8_t* out, const void* data, size_t size) noexcept nogil:
    return put_text(put_uvar(out, 2 * size), data, size)


cdef struct Bits:
    # Most significant first. Writing touches up to 8 bytes past the end.
    uint8_t* out
    uint64_t pending
    unsigned int used


cdef inline void put_few_bits(Bits* bits, uint64_t value, unsigned int count) noexcept nogil:
    """From 1 to 56 bits, with no branch."""
    bits.pending = bits.pending << count | value
    bits.used += count
    put_int64(bits.out, bits.pending << (64 - bits.used))
    bits.out += bits.used >> 3
    bits.used &= 7


cdef inline void put_bits(Bits* bits, uint64_t value, unsigned int count) noexcept nogil:
    if count > 56:
        put_few_bits(bits, value >> 32, count - 32)
        value, count = value & 0xFFFFFFFFU, 32
    put_few_bits(bits, value, count)


cdef inline uint8_t* end_bits(const Bits* bits) noexcept nogil:
    return bits.out + (bits.used > 0)


cdef struct Growing:
    uint8_t* data
    size_t size, capacity


cdef inline void* reserve(Growing* memory, size_t more) noexcept nogil:
    """Room after the end, or NULL without memory. What was there may move."""
    cdef size_t capacity = 2 * (memory.size + more) + 1
    cdef uint8_t* moved
    if memory.size + more >= memory.capacity:
        moved = <uint8_t*>realloc(memory.data, capacity)
        if moved == NULL:
            return NULL
        memory.data, memory.capacity = moved, capacity
    return memory.data + memory.size
