/* Hammers the ring from several threads, for ThreadSanitizer to watch.
 *
 * The threads share nothing but the ring. An item is plain memory, written before its push and
 * again after its pop, so a ring that fails to order the two, or delivers it twice, is a data race.
 * Every thread both pushes and pops, so that a busy machine cannot make it wait for a partner. */

#include "harness.h"

#include "ring.c"

enum { ITEMS = 10000 /* for each thread */ };

typedef struct {
    int producer, serial; /* written by the producer; serials start at 1 */
    int pops;             /* written by the consumer */
} item;

/* Written by its own thread, and read by the main one after the join. */
typedef struct {
    ring *ring;
    pthread_barrier_t *start;
    int number;
    item *items;
    int latest[THREADS]; /* the last serial popped from each producer */
    long foreign;        /* items popped that another thread pushed */
} worker;

static bool
push(worker *w, int serial)
{
    int64_t slot = ring_reserve(w->ring);
    if (slot == NO_SLOT)
        return false;
    item *it = &w->items[serial - 1];
    *it = (item){.producer = w->number, .serial = serial};
    ring_publish(w->ring, slot, it);
    return true;
}

static bool
pop(worker *w)
{
    item *it = ring_pop(w->ring);
    if (it == NULL)
        return false;
    require(it->pops++ == 0, "an item came out twice");
    require(it->serial > w->latest[it->producer], "a producer's items came out of order");
    w->latest[it->producer] = it->serial;
    w->foreign += it->producer != w->number;
    return true;
}

static void
reserve_and_cancel(worker *w)
{
    int64_t slot = ring_reserve(w->ring);
    if (slot != NO_SLOT)
        ring_cancel(w->ring, slot);
}

static void *
work(void *argument)
{
    worker *w = argument;
    seed = (unsigned)w->number;
    pthread_barrier_wait(w->start);
    for (int serial = 1; serial <= ITEMS;) {
        int dice = rand_r(&seed) % 8;
        if (dice == 0)
            reserve_and_cancel(w);
        else if (dice < 4)
            pop(w);
        else if (push(w, serial))
            serial++;
        else if (!pop(w))
            nap(); /* paused threads hold every slot */
    }
    return NULL;
}

/* At rest: empty the ring, and see that every item came out and every slot is still there. */
static void
judge(ring *r, const worker *workers)
{
    worker last = {.ring = r};
    for (int64_t left = ring_count(r); left > 0; left--)
        require(pop(&last), "the count is too high at rest");
    require(!pop(&last), "the count is too low at rest");
    for (int t = 0; t < THREADS; t++) {
        for (int i = 0; i < ITEMS; i++)
            require(workers[t].items[i].pops == 1, "an item was lost");
    }
    bool reserved[r->capacity];
    for (int64_t i = 0; i < r->capacity; i++)
        reserved[i] = false;
    for (int64_t i = 0; i < r->capacity; i++) {
        int64_t slot = ring_reserve(r);
        require(slot >= 0 && slot < r->capacity && !reserved[slot], "a slot was lost or doubled");
        reserved[slot] = true;
    }
    require(ring_reserve(r) == NO_SLOT, "the ring has grown");
}

static void
hammer(int capacity)
{
    ring r = {0};
    pthread_barrier_t start;
    pthread_t threads[THREADS];
    worker workers[THREADS];
    require(ring_init(&r, capacity), "no memory");
    require(pthread_barrier_init(&start, NULL, THREADS) == 0, "no barrier");
    for (int t = 0; t < THREADS; t++) {
        item *items = calloc(ITEMS, sizeof *items);
        require(items != NULL, "no memory");
        workers[t] = (worker){.ring = &r, .start = &start, .number = t, .items = items};
        require(pthread_create(&threads[t], NULL, work, &workers[t]) == 0, "no thread");
    }
    long foreign = 0;
    for (int t = 0; t < THREADS; t++) {
        pthread_join(threads[t], NULL);
        foreign += workers[t].foreign;
    }
    judge(&r, workers);
    printf("capacity %2d: %d items, %6d laps, %6ld passed between threads\n", capacity,
           THREADS * ITEMS, THREADS * ITEMS / capacity, foreign);
    fflush(stdout);
    for (int t = 0; t < THREADS; t++)
        free(workers[t].items);
    pthread_barrier_destroy(&start);
    ring_destroy(&r);
}

int
main(void)
{
    const int capacities[] = {1, 2, 3, 8, 61}; /* the queues of 3 and 61 have cells to spare */
    for (size_t i = 0; i < sizeof capacities / sizeof *capacities; i++)
        hammer(capacities[i]);
    return 0;
}
