// The kernels for large groups and odd heads. They have a module of their own, so that only a process which needs them
// waits for the driver to compile them.
#include "attention.cuh"

#define STAGED_ATTENTION(T)                                        \
    ATTEND(T, attend_many_heads, StagedCache, Packed, LANES<T>, 8) \
    ATTEND(T, attend_spread, StagedCache, Spread, 8, 4)            \
    ATTEND(T, attend_wide, StagedCache, Spread, 18, 2)

FOR_EACH_DTYPE(STAGED_ATTENTION)
