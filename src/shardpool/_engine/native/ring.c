#include "ring.h"

#include <stdlib.h>

/* The queue starts out holding the numbers below `count`. */
static bool
queue_init(index_queue *q, uint64_t size, uint64_t count)
{
    q->size = size;
    q->cells = malloc(size * sizeof *q->cells);
    if (q->cells == NULL)
        return false;
    for (uint64_t i = 0; i < size; i++)
        atomic_init(&q->cells[i], i < count ? size + i : 0);
    atomic_init(&q->head, size);
    atomic_init(&q->tail, size + count);
    return true;
}

static void
queue_put(index_queue *q, int64_t number)
{
    const uint64_t mask = q->size - 1;
    for (;;) {
        uint64_t tail = atomic_load(&q->tail);
        uint64_t lap = tail & ~mask;
        _Atomic uint64_t *cell = &q->cells[tail & mask];
        uint64_t seen = atomic_load(cell);
        if ((seen & ~mask) == lap) {
            /* Written by a producer that has not moved the tail yet: move it for them. */
            atomic_compare_exchange_strong(&q->tail, &tail, tail + 1);
        }
        else if ((seen & ~mask) == lap - q->size
                 && atomic_compare_exchange_strong(cell, &seen, lap | (uint64_t)number)) {
            atomic_compare_exchange_strong(&q->tail, &tail, tail + 1);
            return;
        }
    }
}

static int64_t
queue_get(index_queue *q)
{
    const uint64_t mask = q->size - 1;
    for (;;) {
        uint64_t head = atomic_load(&q->head);
        uint64_t lap = head & ~mask;
        uint64_t seen = atomic_load(&q->cells[head & mask]);
        if ((seen & ~mask) == lap - q->size)
            return NO_SLOT;
        if ((seen & ~mask) == lap && atomic_compare_exchange_strong(&q->head, &head, head + 1))
            return (int64_t)(seen & mask);
    }
}

bool
ring_init(ring *r, int64_t capacity)
{
    uint64_t size = 1;
    while (size < (uint64_t)capacity)
        size *= 2;
    r->slots = calloc((size_t)capacity, sizeof *r->slots);
    if (r->slots == NULL)
        return false;
    r->capacity = capacity;
    return queue_init(&r->free, size, (uint64_t)capacity) && queue_init(&r->filled, size, 0);
}

void
ring_destroy(ring *r)
{
    free((void *)r->slots);
    free((void *)r->free.cells);
    free((void *)r->filled.cells);
}

int64_t
ring_reserve(ring *r)
{
    return queue_get(&r->free);
}

void
ring_cancel(ring *r, int64_t slot)
{
    queue_put(&r->free, slot);
}

/* Slots are relaxed: the queue operation that passes a number on also orders its slot. */
void
ring_publish(ring *r, int64_t slot, void *item)
{
    atomic_store_explicit(&r->slots[slot], item, memory_order_relaxed);
    queue_put(&r->filled, slot);
}

void *
ring_pop(ring *r)
{
    int64_t slot = queue_get(&r->filled);
    if (slot == NO_SLOT)
        return NULL;
    void *item = atomic_load_explicit(&r->slots[slot], memory_order_relaxed);
    atomic_store_explicit(&r->slots[slot], NULL, memory_order_relaxed);
    queue_put(&r->free, slot);
    return item;
}

int64_t
ring_count(ring *r)
{
    uint64_t tail = atomic_load(&r->filled.tail);
    uint64_t head = atomic_load(&r->filled.head);
    return tail > head ? (int64_t)(tail - head) : 0;
}
