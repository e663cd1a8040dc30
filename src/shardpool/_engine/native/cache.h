/* A shard's most recent returns: a small stack that its owner uses, and that any thread may empty.
 * The twin of python/cache.py. It is all inline, as every hit pushes and pops. */

#ifndef SHARDPOOL_CACHE_H
#define SHARDPOOL_CACHE_H

#include "common.h"

#define CACHE_SLOTS 32

/* The owner fills slots upwards from `top`, which it alone writes. Anyone empties a slot, by
 * exchange, so the slots below `top` may have holes. Zeroed, it is empty. */
typedef struct {
    _Atomic int top;
    _Atomic(void *) slots[CACHE_SLOTS];
} cache;

/* As the owner. False if it is full. */
static inline bool
cache_push(cache *c, void *item)
{
    int top = PEEK(c->top);
    while (top > 0 && PEEK(c->slots[top - 1]) == NULL)
        top--;
    void *empty = NULL;
    if (top == CACHE_SLOTS || !atomic_compare_exchange_strong(&c->slots[top], &empty, item))
        return false;
    POKE(c->top, top + 1);
    return true;
}

/* As the owner: the newest item, or NULL. */
static inline void *
cache_pop(cache *c)
{
    for (int slot = PEEK(c->top); slot-- > 0;) {
        void *item = atomic_exchange(&c->slots[slot], NULL);
        POKE(c->top, slot);
        if (item != NULL)
            return item;
    }
    return NULL;
}

/* As any thread: move every item to `items`, oldest first, and give their number. */
static inline int
cache_drain(cache *c, void *items[CACHE_SLOTS])
{
    int count = 0;
    for (int slot = 0; slot < CACHE_SLOTS; slot++) {
        if (atomic_load(&c->slots[slot]) != NULL)
            count += (items[count] = atomic_exchange(&c->slots[slot], NULL)) != NULL;
    }
    return count;
}

static inline int
cache_count(cache *c)
{
    int count = 0;
    for (int slot = PEEK(c->top); slot-- > 0;)
        count += PEEK(c->slots[slot]) != NULL;
    return count;
}

#endif
