#include "wait_queue.h"

#ifdef _WIN32
#define MUTEX_INIT(m) InitializeSRWLock(m)
#define MUTEX_TRY(m) TryAcquireSRWLockExclusive(m)
#define MUTEX_LOCK(m) AcquireSRWLockExclusive(m)
#define MUTEX_UNLOCK(m) ReleaseSRWLockExclusive(m)
#else
#define MUTEX_INIT(m) (*(m) = (mutex)PTHREAD_MUTEX_INITIALIZER)
#define MUTEX_TRY(m) (pthread_mutex_trylock(m) == 0)
#define MUTEX_LOCK(m) pthread_mutex_lock(m)
#define MUTEX_UNLOCK(m) pthread_mutex_unlock(m)
#endif

/* A join or a hand-off holds the lock for less time than it takes to fall asleep. */
#define SPINS 40

static void
list_init(node *list)
{
    list->prev = list->next = list;
}

static void
list_remove(node *n)
{
    n->prev->next = n->next;
    n->next->prev = n->prev;
}

/* A newcomer goes last at once. One who has kept an earlier turn belongs near the front. */
static void
list_insert(node *list, node *n)
{
    node *after = list;
    if (list->prev != list && list->prev->turn > n->turn) {
        after = list->next;
        while (after->turn < n->turn)
            after = after->next;
    }
    n->prev = after->prev;
    n->next = after;
    n->prev->next = after->prev = n;
}

void
wait_queue_init(wait_queue *q, int64_t max_waiters, const double bounds[WAIT_BUCKETS])
{
    MUTEX_INIT(&q->lock);
    list_init(&q->shards);
    POKE(q->max_waiters, max_waiters);
    for (int i = 0; i < WAIT_BUCKETS; i++)
        q->wait_bounds[i] = bounds[i];
}

void
queue_shard_init(queue_shard *s, int64_t max_size)
{
    list_init(&s->node);
    list_init(&s->waiters);
    POKE(s->max_size, max_size);
}

bool
wait_queue_try_lock(wait_queue *q)
{
    for (int i = 0; i < SPINS; i++) {
        if (MUTEX_TRY(&q->lock))
            return true;
    }
    return false;
}

void
wait_queue_lock(wait_queue *q)
{
    MUTEX_LOCK(&q->lock);
}

void
wait_queue_unlock(wait_queue *q)
{
    MUTEX_UNLOCK(&q->lock);
}

waiter *
wait_queue_first_in(queue_shard *s)
{
    return s->waiters.next != &s->waiters ? (waiter *)s->waiters.next : NULL;
}

/* Put a shard where its first waiter's turn says. */
static void
relist(wait_queue *q, queue_shard *s)
{
    list_remove(&s->node);
    list_init(&s->node);
    waiter *first = wait_queue_first_in(s);
    if (first != NULL) {
        s->node.turn = first->node.turn;
        list_insert(&q->shards, &s->node);
    }
}

void
wait_queue_start_clock(waiter *w, double now)
{
    if (w->queued_at == 0) {
        w->queued_at = now;
        w->waits++;
    }
}

static void
stop_clock(wait_queue *q, waiter *w, double now)
{
    double seconds = now > w->queued_at ? now - w->queued_at : 0;
    int bucket = 0;
    while (bucket < WAIT_BUCKETS - 1 && q->wait_bounds[bucket] < seconds)
        bucket++;
    q->wait_counts[bucket]++;
    q->wait_seconds += seconds;
    w->queued_at = 0;
}

void
wait_queue_move(wait_queue *q, waiter *w, int64_t state, double now)
{
    queue_shard *s = w->shard;
    int64_t old = PEEK(w->state);
    int change = in_queue(state) - in_queue(old);
    if (w->queued_at != 0)
        stop_clock(q, w, now);
    if (change != 0) {
        waiter *first = wait_queue_first_in(s);
        if (change < 0)
            list_remove(&w->node);
        else {
            if (w->node.turn == 0)
                w->node.turn = ++q->turns;
            list_insert(&s->waiters, &w->node);
        }
        if (wait_queue_first_in(s) != first)
            relist(q, s);
        atomic_fetch_add(&s->waiting, change);
        POKE(q->pending, PEEK(q->pending) + change);
    }
    POKE(q->queued, PEEK(q->queued) + (state == WAITER_QUEUED) - (old == WAITER_QUEUED));
    atomic_store(&w->state, state);
}

static bool
has_room(queue_shard *s)
{
    return atomic_load(&s->size) < PEEK(s->max_size);
}

waiter *
wait_queue_first(wait_queue *q, bool queued_only)
{
    waiter *best = NULL;
    if (queued_only && PEEK(q->queued) == 0)
        return NULL;
    for (node *at = q->shards.next; at != &q->shards; at = at->next) {
        queue_shard *s = (queue_shard *)at;
        if (best != NULL && best->node.turn < at->turn)
            break;
        if (!has_room(s))
            continue;
        node *n = s->waiters.next;
        while (queued_only && n != &s->waiters && PEEK(((waiter *)n)->state) != WAITER_QUEUED)
            n = n->next;
        if (n != &s->waiters && (best == NULL || n->turn < best->node.turn))
            best = (waiter *)n;
    }
    return best;
}

bool
wait_queue_try_join(wait_queue *q, waiter *w, double now)
{
    if (!PEEK(q->saturated) || PEEK(q->queued) >= PEEK(q->max_waiters) || !has_room(w->shard))
        return false;
    wait_queue_move(q, w, WAITER_QUEUED, now);
    wait_queue_start_clock(w, now);
    q->joined++;
    return true;
}

waiter *
wait_queue_take_turn(wait_queue *q, queue_shard *from, bool movable)
{
    waiter *w = wait_queue_first(q, false), *own = wait_queue_first_in(from);
    if (w == NULL || (own != NULL && own->node.turn < w->node.turn))
        w = own;
    if (w == NULL || PEEK(w->state) != WAITER_QUEUED)
        return NULL;
    if (w->shard != from) {
        if (!movable || !shard_try_grow(w->shard))
            return NULL;
        atomic_fetch_sub(&from->size, 1);
    }
    return w;
}
