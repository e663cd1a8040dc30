/* Threads share a few connections through a saturated wait queue, for ThreadSanitizer.
 *
 * As in the engine, a waiter reads its state without the lock, and then uses what it was handed. A
 * connection is plain memory, so a hand-off that is not ordered, or is made twice, is a data race. */

#include "harness.h"

#include <math.h>

#include "wait_queue.c"

enum { CALLERS = 2 * THREADS, SHARDS = 5, CONNECTIONS = 2, ROUNDS = 3000, MAX_WAITERS = 5 };

typedef struct {
    int uses;
} connection;

typedef struct {
    waiter in_queue;
    connection *granted;
    long served, timeouts, refusals;
} caller;

static wait_queue queue;
static queue_shard shards[SHARDS]; /* some have two callers, as a loop has many tasks */
static caller callers[CALLERS];
static connection connections[CONNECTIONS];
static connection *idle[CONNECTIONS]; /* under the lock, like `idle_count` */
static int idle_count;

static void
lock(void)
{
    if (!wait_queue_try_lock(&queue))
        wait_queue_lock(&queue);
}

/* Whom a search of all callers would serve with a return to `from`. */
static caller *
oldest(queue_shard *from)
{
    caller *best = NULL;
    for (caller *c = callers; c < callers + CALLERS; c++) {
        waiter *w = &c->in_queue;
        if (in_queue(PEEK(w->state)) && (w->shard == from || has_room(w->shard))
            && (best == NULL || w->node.turn < best->in_queue.node.turn))
            best = c;
    }
    return best;
}

static connection *
acquire(caller *self)
{
    waiter *w = &self->in_queue;
    lock();
    if (rand_r(&seed) % 4) /* else it keeps its turn, as after a failed check */
        w->node.turn = 0;
    atomic_store(&w->state, WAITER_NEW);
    self->granted = idle_count && shard_try_grow(w->shard) ? idle[--idle_count] : NULL;
    POKE(queue.saturated, idle_count == 0);
    bool joined = self->granted == NULL && wait_queue_try_join(&queue, w, 1);
    self->refusals += self->granted == NULL && !joined;
    require(PEEK(queue.queued) <= MAX_WAITERS, "max_waiters was passed");
    wait_queue_unlock(&queue);
    for (int patience = rand_r(&seed) % 20; joined && atomic_load(&w->state) == WAITER_QUEUED;) {
        nap();
        if (patience-- > 0)
            continue;
        lock();
        if (PEEK(w->state) == WAITER_QUEUED) {
            wait_queue_move(&queue, w, WAITER_NEW, 2);
            self->timeouts++;
        }
        wait_queue_unlock(&queue);
    }
    return self->granted;
}

static void
release(queue_shard *from, connection *conn)
{
    lock();
    caller *expected = oldest(from);
    caller *taker = (caller *)wait_queue_take_turn(&queue, from, true);
    require(taker == expected, "a waiter was served out of turn");
    if (taker != NULL) {
        taker->granted = conn;
        wait_queue_move(&queue, &taker->in_queue, WAITER_GRANTED, 2);
    }
    else {
        atomic_fetch_sub(&from->size, 1);
        idle[idle_count++] = conn;
    }
    wait_queue_unlock(&queue);
}

static void *
work(void *argument)
{
    caller *self = argument;
    queue_shard *shard = self->in_queue.shard;
    seed = (unsigned)(self - callers);
    for (int round = 0; round < ROUNDS; round++) {
        connection *conn = acquire(self);
        if (conn == NULL || rand_r(&seed) % 2)
            nap();
        if (conn != NULL) {
            require(atomic_load(&shard->size) == 1, "a shard's size is wrong");
            conn->uses++;
            self->served++;
            release(shard, conn);
        }
    }
    return NULL;
}

int
main(void)
{
    pthread_t threads[CALLERS];
    long served = 0, timeouts = 0, refusals = 0;
    wait_queue_init(&queue, MAX_WAITERS, (double[WAIT_BUCKETS]){INFINITY});
    for (int s = 0; s < SHARDS; s++)
        queue_shard_init(&shards[s], 1);
    for (int c = 0; c < CONNECTIONS; c++)
        idle[idle_count++] = &connections[c];
    for (int c = 0; c < CALLERS; c++)
        callers[c].in_queue.shard = &shards[c % SHARDS];
    for (int c = 0; c < CALLERS; c++)
        require(pthread_create(&threads[c], NULL, work, &callers[c]) == 0, "no thread");
    for (int c = 0; c < CALLERS; c++) {
        pthread_join(threads[c], NULL);
        served += callers[c].served;
        timeouts += callers[c].timeouts;
        refusals += callers[c].refusals;
    }
    require(idle_count == CONNECTIONS, "a connection was lost");
    require(connections[0].uses + connections[1].uses == served, "a use was lost");
    require(queue.pending == 0 && queue.shards.next == &queue.shards, "the queue is not empty");
    require(queue.wait_counts[0] == queue.joined, "a wait was not counted once");
    require(queue.joined > timeouts && timeouts && refusals, "some path was never taken");
    printf("%ld served, %ld waited, %ld timed out, %ld refused\n", served, (long)queue.joined,
           timeouts, refusals);
    return 0;
}
