/* A pool's one queue of waiters, and the pool's lock. The twin of python/wait_queue.py, which
 * explains it. All but the lock's own functions and `shard_try_grow` need the lock. */

#ifndef SHARDPOOL_WAIT_QUEUE_H
#define SHARDPOOL_WAIT_QUEUE_H

#include "common.h"

#ifdef _WIN32
#include <windows.h>
typedef SRWLOCK mutex;
#else
#include <pthread.h>
typedef pthread_mutex_t mutex;
#endif

#define WAIT_BUCKETS 13

/* The same numbers as WaiterState. Only the middle two of these four are in the queue. */
enum { WAITER_NEW, WAITER_QUEUED, WAITER_EXPECTING, WAITER_GRANTED };

/* A member of a circular list that is sorted by `turn`. */
typedef struct node {
    struct node *prev, *next;
    int64_t turn;
} node;

/* What the queue knows of a shard. */
typedef struct {
    node node;               /* in the queue's `shards`, by the turn of any first waiter */
    node waiters;
    _Atomic int64_t waiting; /* their number; its owner reads this without the lock */
    _Atomic int64_t size;    /* changed by its owner too, without the lock */
    _Atomic int64_t max_size;
} queue_shard;

typedef struct {
    node node;
    queue_shard *shard;
    _Atomic int64_t state; /* its caller reads this without the lock, so it is written last */
    double queued_at;      /* while its wait is being timed; else 0 */
    int64_t waits;         /* the waits that have been timed */
} waiter;

typedef struct {
    mutex lock;
    node shards;
    int64_t turns;
    _Atomic int64_t max_waiters;
    _Atomic int64_t saturated, pending, queued; /* also read without the lock */
    int64_t joined, wait_counts[WAIT_BUCKETS];
    double wait_seconds, wait_bounds[WAIT_BUCKETS];
} wait_queue;

/* Each is zeroed first. */
PRIVATE void wait_queue_init(wait_queue *q, int64_t max_waiters, const double bounds[WAIT_BUCKETS]);
PRIVATE void queue_shard_init(queue_shard *s, int64_t max_size);

PRIVATE bool wait_queue_try_lock(wait_queue *q);
PRIVATE void wait_queue_lock(wait_queue *q);
PRIVATE void wait_queue_unlock(wait_queue *q);

PRIVATE void wait_queue_move(wait_queue *q, waiter *w, int64_t state, double now);
PRIVATE void wait_queue_start_clock(waiter *w, double now);
PRIVATE waiter *wait_queue_first(wait_queue *q, bool queued_only);
PRIVATE waiter *wait_queue_first_in(queue_shard *s);
PRIVATE bool wait_queue_try_join(wait_queue *q, waiter *w, double now);
PRIVATE waiter *wait_queue_take_turn(wait_queue *q, queue_shard *from, bool movable);

static inline bool
in_queue(int64_t state)
{
    return state == WAITER_QUEUED || state == WAITER_EXPECTING;
}

/* Grow unless that would pass `max_size`. */
static inline bool
shard_try_grow(queue_shard *s)
{
    int64_t size = atomic_load(&s->size);
    while (size < PEEK(s->max_size)) {
        if (atomic_compare_exchange_weak(&s->size, &size, size + 1))
            return true;
    }
    return false;
}

#endif
