/* The one clock of every pool. The twin of python/clock.py. */

#ifndef SHARDPOOL_CLOCK_H
#define SHARDPOOL_CLOCK_H

#include "support.h"

PRIVATE extern _Atomic double skew; /* written only by tests */

static inline double
now(void)
{
#if PY_VERSION_HEX >= 0x030D0000
    PyTime_t nanoseconds;
    (void)PyTime_MonotonicRaw(&nanoseconds);
#else
    _PyTime_t nanoseconds = _PyTime_GetMonotonicClock();
#endif
    return (double)nanoseconds * 1e-9 + PEEK(skew);
}

/* A clock that is several times cheaper to read, and is behind by about `coarse_tick`. */

PRIVATE extern double coarse_tick; /* set once, when the module is imported */

#ifdef CLOCK_MONOTONIC_COARSE
static inline double
coarse(int (*query)(clockid_t, struct timespec *))
{
    struct timespec time = {0};
    (void)query(CLOCK_MONOTONIC_COARSE, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}
#define COARSE_NOW() (coarse(clock_gettime) + PEEK(skew))
#define COARSE_TICK() coarse(clock_getres)
#else
#define COARSE_NOW() now()
#define COARSE_TICK() 0.0
#endif

#endif
