/* Searches of packed floats. They stop only between blocks, so that they vectorize. */
#ifndef IOTPOOL_SCAN_H
#define IOTPOOL_SCAN_H

#include <stddef.h>
#include <string.h>

#include "common/vectorized.h"

#define DEFINE_HAS_NAN(bits, real)                                                  \
    VECTORIZED static int has_nan##bits(const void *values, size_t count)           \
    {                                                                               \
        int##bits##_t found = 0;                                                    \
        for (size_t i = 0; i < count && !found;) {                                  \
            size_t stop = count - i < 4096 ? count : i + 4096;                      \
            for (; i < stop; i++) {                                                 \
                real value;                                                         \
                memcpy(&value, (const char *)values + i * sizeof value, bits / 8);  \
                found |= value != value ? -1 : 0;                                   \
            }                                                                       \
        }                                                                           \
        return found != 0;                                                          \
    }

/* Clears the bit of each NaN among `octets` times eight values. */
#define DEFINE_CLEAR_NANS(bits, real)                                                             \
    VECTORIZED static void clear_nans##bits(const void *values, size_t octets, uint8_t *validity) \
    {                                                                                             \
        for (size_t i = 0; i < octets; i++) {                                                     \
            real octet[8];                                                                        \
            unsigned present = 0;                                                                 \
            memcpy(octet, (const char *)values + i * sizeof octet, sizeof octet);                 \
            for (unsigned j = 0; j < 8; j++)                                                      \
                present |= (unsigned)(octet[j] == octet[j]) << j;                                 \
            validity[i] &= present;                                                               \
        }                                                                                         \
    }

DEFINE_CLEAR_NANS(32, float)
DEFINE_CLEAR_NANS(64, double)
DEFINE_HAS_NAN(32, float)
DEFINE_HAS_NAN(64, double)

#endif
