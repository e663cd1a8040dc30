/* Tally. batch.py documents it. These files are built into the one extension. */

#include "../../_engine/native/engine.h"

typedef struct {
    PyObject_HEAD
    char before[CACHE_LINE]; /* each thread writes its own for every item */
    _Atomic int64_t started, completed, failed, cancelled, has_scope;
    _Atomic double began;
    coarse_clock clock;
    char after[CACHE_LINE];
} Tally;

static inline void
count_start(Tally *tally, double began)
{
    POKE(tally->began, began);
    POKE(tally->started, PEEK(tally->started) + 1);
}
