/* A bounded, lock-free FIFO of pointers. The twin of python/ring.py, which explains it. */

#ifndef SHARDPOOL_RING_H
#define SHARDPOOL_RING_H

#include "common.h"

#define NO_SLOT (-1)

/* Every word is written by compare-exchange alone, by any thread. */
typedef struct {
    _Atomic uint64_t *cells;
    uint64_t size; /* a power of two, so that a lap is a position's high bits */
    char pad0[CACHE_LINE];
    _Atomic uint64_t head;
    char pad1[CACHE_LINE];
    _Atomic uint64_t tail;
    char pad2[CACHE_LINE];
} index_queue;

typedef struct {
    int64_t capacity;
    _Atomic(void *) *slots; /* each written by the holder of its number */
    index_queue free, filled;
} ring;

/* `r` is zeroed. Call ring_destroy afterwards even if this fails. */
PRIVATE bool ring_init(ring *r, int64_t capacity);
PRIVATE void ring_destroy(ring *r);

/* A push is two steps: reserve a slot, which may give NO_SLOT; then publish or cancel it. */
PRIVATE int64_t ring_reserve(ring *r);
PRIVATE void ring_publish(ring *r, int64_t slot, void *item);
PRIVATE void ring_cancel(ring *r, int64_t slot);

/* The oldest item, or NULL. */
PRIVATE void *ring_pop(ring *r);
/* Exact only while no operation is under way. */
PRIVATE int64_t ring_count(ring *r);

#endif
