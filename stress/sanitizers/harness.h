/* What the harnesses share. Include it before the code under test, which it slows at random. */

#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { THREADS = 4, NAP_ODDS = 64 };

static _Thread_local unsigned seed;

static void
nap(void)
{
    nanosleep(&(struct timespec){.tv_nsec = 1000}, NULL);
}

static inline void
maybe_nap(void)
{
    if (rand_r(&seed) % NAP_ODDS == 0)
        nap();
}

/* Naps just before atomic writes leave threads with stale values, however few the cores. */
#undef atomic_compare_exchange_strong
#define atomic_compare_exchange_strong(word, expected, desired)                                    \
    (maybe_nap(), atomic_compare_exchange_strong_explicit(word, expected, desired,                 \
                                                          memory_order_seq_cst,                    \
                                                          memory_order_seq_cst))
#undef atomic_exchange
#define atomic_exchange(word, value)                                                               \
    (maybe_nap(), atomic_exchange_explicit(word, value, memory_order_seq_cst))

static void
require(bool holds, const char *otherwise)
{
    if (!holds) {
        fprintf(stderr, "FAILED: %s\n", otherwise);
        _Exit(1);
    }
}
