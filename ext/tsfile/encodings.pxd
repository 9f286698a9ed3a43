# The server's default encoding of each type. All are lossless.
#
# A series that a load creates keeps the file's encoding, and with these it is just what an insert makes.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t

from iotpool._core.common.bits cimport leading_zeros, trailing_zeros
from iotpool._core.common.buffer cimport put_byte, put_int32, put_int64
from iotpool._core.columns.scalar cimport BOOLEAN, DOUBLE, FLOAT, is_real, type_width
from iotpool._core.tsfile.output cimport MAX_UVAR, Bits, end_bits, put_bits, put_few_bits, put_str, put_uvar


cdef enum:
    PLAIN = 0
    RLE = 2
    TS_2DIFF = 4
    GORILLA = 8
    DELTAS_A_BLOCK = 128
    GROUPS_A_RUN = 63
    VALUES_A_WINDOW = 16


cdef struct Values:
    # The cells of one page that are not null: integers widened, the bits of floats, or where text starts.
    int type
    Py_ssize_t count
    uint64_t* words  # with room for one more
    Py_ssize_t* sizes  # text and BLOB only


cdef inline int encoding_of(int type) noexcept nogil:
    if type == BOOLEAN:
        return RLE
    return GORILLA if is_real(type) else TS_2DIFF if type_width(type) else PLAIN


cdef inline size_t encoded_bound(const Values* values) noexcept nogil:
    cdef size_t bound = 64 + 2 * MAX_UVAR * values.count
    cdef Py_ssize_t index
    for index in range(0 if type_width(values.type) else values.count):
        bound += values.sizes[index]
    return bound


cdef inline uint8_t* put_gorilla(
    uint8_t* out, uint64_t* words, Py_ssize_t count, unsigned int width, uint64_t end_mark
) noexcept nogil:
    """Each value's XOR with the previous, within a window of bits.

    The writer is free to choose the windows. One for each block of values is quicker to find than one
    for each value, and narrows again after an outlier.
    """
    cdef Bits bits = Bits(out, 0, 0)
    cdef unsigned int field = 6 if width == 64 else 5, low = 0, length = 0, own_low, own_length, changes
    cdef uint64_t change, changed, any_bits
    cdef Py_ssize_t index = 0, stop, at
    cdef bint fits
    words[count] = end_mark
    put_bits(&bits, words[0], width)
    while index < count:
        # The end mark is unlike the values, so it gets a block of its own.
        stop, any_bits, changes = max(min(index + VALUES_A_WINDOW, count - 1), index + 1), 0, 0
        for at in range(index, stop):
            any_bits |= words[at] ^ words[at + 1]
            changes += words[at] != words[at + 1]
        own_low = trailing_zeros(any_bits) if any_bits else low
        own_length = 64 - leading_zeros(any_bits) - own_low if any_bits else length
        fits = own_low >= low and own_low + own_length <= low + length
        if not fits or (length - own_length) * changes > 2 * field:
            low, length = own_low, own_length
            while words[index] == words[index + 1]:
                put_few_bits(&bits, 0, 1)
                index += 1
            put_few_bits(&bits, (3 << field | width - low - length) << field | length - 1, 2 + 2 * field)
            put_bits(&bits, (words[index] ^ words[index + 1]) >> low, length)
            index += 1
        for at in range(index, stop):
            change = words[at] ^ words[at + 1]
            changed = -<uint64_t>(change != 0)  # a mask, since repeats fall at random
            if length <= 54:
                put_few_bits(&bits, (2ULL << length | change >> low) & changed, 1 + (length + 1 & changed))
            elif change:
                put_few_bits(&bits, 2, 2)
                put_bits(&bits, change >> low, length)
            else:
                put_few_bits(&bits, 0, 1)
        index = stop
    put_few_bits(&bits, 0, 1)  # the reader needs at least one bit of padding
    return end_bits(&bits)


cdef inline int64_t delta_at(const uint64_t* words, Py_ssize_t index, bint wide) noexcept nogil:
    cdef uint64_t delta = words[index + 1] - words[index]
    return <int64_t>delta if wide else <int32_t><uint32_t>delta


cdef inline uint8_t* put_deltas(
    uint8_t* out, const uint64_t* words, Py_ssize_t count, bint wide
) noexcept nogil:
    """Blocks of a first value, the least difference, and what each difference exceeds that by."""
    cdef Py_ssize_t index, deltas
    cdef int64_t least, greatest
    cdef unsigned int width
    cdef Bits bits
    while count > 0:
        deltas = min(count - 1, <Py_ssize_t>DELTAS_A_BLOCK)
        least = greatest = delta_at(words, 0, wide) if deltas else 0
        for index in range(deltas):
            least = min(least, delta_at(words, index, wide))
            greatest = max(greatest, delta_at(words, index, wide))
        if greatest == least:  # Even steps take no bits, so the block goes on as long as they do.
            while deltas < count - 1 and delta_at(words, deltas, wide) == least:
                deltas += 1
        width = 0 if greatest == least else 64 - leading_zeros(<uint64_t>greatest - <uint64_t>least)
        out = put_int32(put_int32(out, deltas), width)
        if wide:
            out = put_int64(put_int64(out, least), words[0])
        else:
            out = put_int32(put_int32(out, least), words[0])
        bits = Bits(out, 0, 0)
        for index in range(deltas if width else 0):
            put_bits(&bits, <uint64_t>delta_at(words, index, wide) - <uint64_t>least, width)
        out, words, count = end_bits(&bits), words + deltas + 1, count - deltas - 1
    return out


cdef inline uint8_t* put_booleans(uint8_t* out, const uint64_t* words, Py_ssize_t count) noexcept nogil:
    """Bit-packed runs only: compression finds the repeats."""
    cdef Py_ssize_t index, taken, groups = (count + 7) // 8
    cdef Bits bits
    out = put_byte(put_uvar(out, 1 + groups + 2 * ((groups + GROUPS_A_RUN - 1) // GROUPS_A_RUN)), 1)
    while count > 0:
        taken = min(count, 8 * GROUPS_A_RUN)
        bits = Bits(put_byte(put_uvar(out, (taken + 7) // 8 * 2 + 1), (taken - 1) % 8 + 1), 0, 0)
        for index in range(taken):
            put_few_bits(&bits, words[index], 1)
        out, words, count = end_bits(&bits), words + taken, count - taken
    return out


cdef inline uint8_t* put_values(uint8_t* out, const Values* values) noexcept nogil:
    """At least one value, in no more than `encoded_bound` bytes."""
    cdef Py_ssize_t index
    if values.type == DOUBLE:
        return put_gorilla(out, values.words, values.count, 64, 0x7FF8000000000000ULL)
    if values.type == FLOAT:
        return put_gorilla(out, values.words, values.count, 32, 0x7FC00000)
    if values.type == BOOLEAN:
        return put_booleans(out, values.words, values.count)
    if type_width(values.type):
        return put_deltas(out, values.words, values.count, type_width(values.type) == 8)
    for index in range(values.count):
        out = put_str(out, <const void*>values.words[index], values.sizes[index])
    return out
