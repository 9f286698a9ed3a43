/* Conversion between the host's byte order and the wire's. Each function is its own inverse. */
#ifndef IOTPOOL_BYTEORDER_H
#define IOTPOOL_BYTEORDER_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "common/vectorized.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "iotpool needs a little-endian host"
#endif

#define big_endian16 __builtin_bswap16
#define big_endian32 __builtin_bswap32
#define big_endian64 __builtin_bswap64

#define DEFINE_COPY(bits)                                                                         \
    VECTORIZED static void copy_big_endian##bits(void *target, const void *source, size_t count)  \
    {                                                                                             \
        for (size_t i = 0; i < count; i++) {                                                      \
            uint##bits##_t value;                                                                 \
            memcpy(&value, (const char *)source + i * sizeof value, sizeof value);                \
            value = big_endian##bits(value);                                                      \
            memcpy((char *)target + i * sizeof value, &value, sizeof value);                      \
        }                                                                                         \
    }

DEFINE_COPY(32)
DEFINE_COPY(64)

#endif
