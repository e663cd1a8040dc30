/* What every part shares. The ring, the cache and the wait queue use no more than this, and nothing
 * of Python's, so that ThreadSanitizer can test them alone. */

#ifndef SHARDPOOL_COMMON_H
#define SHARDPOOL_COMMON_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define CACHE_LINE 64

#define PEEK(field) atomic_load_explicit(&(field), memory_order_relaxed)
#define POKE(field, value) atomic_store_explicit(&(field), (value), memory_order_relaxed)

/* Shared between our files, and not exported, so that it is reached directly. */
#ifdef __GNUC__
#define PRIVATE __attribute__((visibility("hidden")))
#else
#define PRIVATE
#endif

#endif
