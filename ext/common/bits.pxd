# What the compiler offers for the bits of a 64-bit word. Zeros cannot be counted in a word of zeros.

cdef extern from * nogil:
    int leading_zeros "__builtin_clzll"(unsigned long long value)
    int trailing_zeros "__builtin_ctzll"(unsigned long long value)
    int count_bits "__builtin_popcountll"(unsigned long long value)
