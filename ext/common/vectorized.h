/* Marks a loop that gains from vector instructions. */
#ifndef IOTPOOL_VECTORIZED_H
#define IOTPOOL_VECTORIZED_H

#include <stdint.h>

/* Baseline x86-64 has no byte shuffle, so let the loader pick an AVX2 build where it can run. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) /* which refuses this pair */
#define VECTORIZED __attribute__((target_clones("avx2", "default"), unused))
#else
#define VECTORIZED __attribute__((unused))
#endif

#endif
