/* The one clock of every pool. The twin of python/clock.py. */

#ifndef SHARDPOOL_CLOCK_H
#define SHARDPOOL_CLOCK_H

#include "support.h"

PRIVATE extern _Atomic double skew; /* written only by tests */

#if defined(__linux__) || defined(__APPLE__)
static inline double
read_clock(int (*query)(clockid_t, struct timespec *), clockid_t clock)
{
    struct timespec time = {0};
    (void)query(clock, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}
#endif

static inline double
monotonic(void)
{
#if defined(__linux__)
    return read_clock(clock_gettime, CLOCK_BOOTTIME);
#elif defined(__APPLE__)
    return read_clock(clock_gettime, CLOCK_MONOTONIC);
#elif PY_VERSION_HEX >= 0x030D0000
    PyTime_t nanoseconds;
    (void)PyTime_MonotonicRaw(&nanoseconds);
    return (double)nanoseconds * 1e-9;
#else
    return (double)_PyTime_GetMonotonicClock() * 1e-9;
#endif
}

static inline double
now(void)
{
    return monotonic() + PEEK(skew);
}

/* A clock that is several times cheaper to read, and is behind by about `coarse_tick`.
 *
 * Of Linux's cheap clocks only the wall clock moves during sleep, and it can be set. So it serves
 * only to say that a thread's last reading of the real one is still good. */

typedef struct {
    _Atomic double wall, moment; /* written by the shard's owner */
} coarse_clock;

PRIVATE extern double coarse_tick; /* set once, when the module is imported */

#ifdef __linux__
static inline double
coarse_now(coarse_clock *last)
{
    double wall = read_clock(clock_gettime, CLOCK_REALTIME_COARSE);
    if (wall != PEEK(last->wall)) {
        POKE(last->wall, wall);
        POKE(last->moment, monotonic());
    }
    return PEEK(last->moment) + PEEK(skew);
}
#define COARSE_TICK() read_clock(clock_getres, CLOCK_REALTIME_COARSE)
#else
#define coarse_now(last) now()
#define COARSE_TICK() 0.0
#endif

#endif
