/* An owner pushes to and pops from a shard's cache while thieves empty it, for ThreadSanitizer.
 *
 * An item is plain memory, written before its push and again by its taker. So a cache that fails to
 * order the two, or gives an item to two takers, is a data race. */

#include "harness.h"

#include "cache.h"

enum { ITEMS = 200000 };

typedef struct {
    int serial, takers;
} item;

static cache the_cache;
static item items[ITEMS];
static atomic_bool finished;

static void
take(item *it)
{
    require(it->serial == it - items + 1, "an item came out before it was written");
    require(it->takers++ == 0, "an item came out twice");
}

static long
drain(void)
{
    void *drained[CACHE_SLOTS];
    int count = cache_drain(&the_cache, drained);
    for (int i = 0; i < count; i++)
        take(drained[i]);
    return count;
}

static void *
steal(void *stolen)
{
    seed = (unsigned)(size_t)stolen;
    while (!atomic_load(&finished)) {
        *(long *)stolen += drain();
        nap();
    }
    return NULL;
}

int
main(void)
{
    pthread_t thieves[THREADS - 1];
    long stolen[THREADS - 1] = {0}, all_stolen = 0, refused = 0;
    for (int t = 0; t < THREADS - 1; t++)
        require(pthread_create(&thieves[t], NULL, steal, &stolen[t]) == 0, "no thread");
    for (int pushed = 0; pushed < ITEMS;) {
        int pushes_in_8 = pushed / 1000 % 2 ? 7 : 4; /* by turns it fills, and stays nearly empty */
        item *it = &items[pushed];
        if (rand_r(&seed) % 8 < pushes_in_8) {
            it->serial = pushed + 1;
            cache_push(&the_cache, it) ? pushed++ : refused++;
        }
        else if ((it = cache_pop(&the_cache)) != NULL)
            take(it);
    }
    atomic_store(&finished, true);
    for (int t = 0; t < THREADS - 1; t++) {
        pthread_join(thieves[t], NULL);
        all_stolen += stolen[t];
    }
    int left = cache_count(&the_cache);
    require(drain() == left, "the count is wrong at rest");
    for (int i = 0; i < ITEMS; i++)
        require(items[i].takers == 1, "an item was lost");
    require(all_stolen > 0 && refused > 0, "it was never robbed, or never full");
    printf("%d items, %ld stolen, %ld pushes to a full cache\n", ITEMS, all_stolen, refused);
    return 0;
}
