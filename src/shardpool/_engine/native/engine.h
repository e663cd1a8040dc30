/* The engine's Python types, and what each of their files offers the others. Each has a twin in
 * python/, which says what its fields mean. */

#ifndef SHARDPOOL_ENGINE_H
#define SHARDPOOL_ENGINE_H

#include "support.h" /* first, as Python.h must be */

#include "cache.h"
#include "clock.h"
#include "ring.h"
#include "wait_queue.h"

PRIVATE extern PyTypeObject ConnectionType, FlagsType, RingType, WaitQueueType, WaiterType,
    WakerType, ShardType, LeaseType, BlockingLeaseType, PoolType, BlockingPoolType, DoneType,
    CallType, AcquiringType, JobType, BatchType, TallyType;

/* connection.c */

enum { IDLE, LEASED, PARKED }; /* the same numbers as ConnectionState */
#define NO_SHARD 0

/* Written only by whoever has it in hand. */
typedef struct {
    PyObject_HEAD
    PyObject *conn, *is_clean;
    _Atomic double born, expires, idle_since, leased_at, ping_after;
    _Atomic int64_t state, uses, generation, home, opener, descriptor;
    /* Any thread may read these two, so their references change hands only under the guard. */
    _Atomic(PyObject *) task, job;
    _Atomic bool guard;
} Connection;

static inline void
guard_borrower(Connection *connection)
{
    while (atomic_exchange(&connection->guard, true))
        continue; /* it is held for two stores */
}

static inline void
unguard_borrower(Connection *connection)
{
    atomic_store_explicit(&connection->guard, false, memory_order_release);
}

/* Set its `task` or its `job`. Steals `value`, which may be NULL. */
static inline void
set_borrower(Connection *connection, _Atomic(PyObject *) *field, PyObject *value)
{
    guard_borrower(connection);
    PyObject *old = PEEK(*field);
    POKE(*field, value);
    unguard_borrower(connection);
    Py_XDECREF(old);
}

/* Written under the pool's lock. Padded, so that nothing else writes the line that hits read. */
typedef struct {
    PyObject_HEAD
    char pad0[CACHE_LINE];
    _Atomic int64_t busy, generation;
    _Atomic double idle_timeout, max_uses;
    char pad1[CACHE_LINE];
} Flags;

static inline PyObject *
conn_of(Connection *connection)
{
    return connection->conn != NULL ? connection->conn : Py_None;
}

static inline void
connection_lease(Connection *connection, double moment)
{
    POKE(connection->leased_at, moment);
    POKE(connection->uses, PEEK(connection->uses) + 1);
    POKE(connection->idle_since, INFINITY);
    POKE(connection->state, LEASED);
}

static inline void
connection_check_in(Connection *connection, double moment)
{
    POKE(connection->idle_since, moment);
    POKE(connection->state, IDLE);
}

static inline void
connection_park(Connection *connection)
{
    POKE(connection->home, NO_SHARD);
    POKE(connection->state, PARKED);
}

static inline void
connection_move_to(Connection *connection, int64_t home)
{
    POKE(connection->home, home);
    POKE(connection->state, IDLE);
}

static inline bool
usable(Flags *flags, Connection *connection, double moment)
{
    return PEEK(connection->generation) == atomic_load(&flags->generation)
           && moment < PEEK(connection->expires)
           && moment - PEEK(connection->idle_since) < PEEK(flags->idle_timeout)
           && (double)PEEK(connection->uses) < PEEK(flags->max_uses);
}

/* ring_type.c */

typedef struct {
    PyObject_HEAD
    _Atomic bool *lent; /* by slot: Python has reserved it. Lets us refuse any other number */
    ring ring;
} Ring;

/* wait_queue_type.c */

/* It owns a reference to each waiter in it. */
typedef struct {
    PyObject_HEAD
    wait_queue queue;
} WaitQueue;

/* Take the pool's lock, letting other threads run while it waits. */
PRIVATE void lock_queue(WaitQueue *queue);

/* shard.c */

typedef struct {
    PyObject_HEAD
    _Atomic bool initializing;

    /* Written once, by __init__, which publishes them by storing `flags` last. */
    _Atomic(Flags *) flags;
    Ring *ring;
    WaitQueue *queue;
    PyTypeObject *lease_type, *meta_type, *waiter_type;
    PyObject *idle, *locking, *timeout, *mark;
    PyObject *recycle, *renew, *commit, *reset; /* NULL if not overridden */
    PyObject *loop;                             /* NULL unless it is an AsyncPool's */
    PyObject *get_running_loop;
    PyObject *task_of, *job_variable;
    const volatile char *mark_byte;     /* NULL unless the mark is memory; then `pid` serves */
    int64_t pid;
    bool moves_freely, direct, announces, coarse;

    _Atomic int64_t id, owner, ended, has_owner_jobs, acquires, unparked, min_idle, runs_jobs;
    /* Written by the owner: a thread state, and the version of its context, with no task or job. */
    _Atomic uint64_t plain_thread, plain_context;
    PyObject *last_task; /* a weak reference, or NULL; used only on the shard's loop */
    coarse_clock clock;
    queue_shard in_queue;
    cache cache;
} Shard;

/* Moves on whenever a pointer that some thread remembers may have gone stale. */
PRIVATE extern struct epoch {
    char pad0[CACHE_LINE];
    _Atomic uint64_t value;
    char pad1[CACHE_LINE];
} epoch;

/* Whether its __init__ has run. If not, a TypeError is set. */
PRIVATE bool shard_ready(Shard *shard);
/* Run an awaitable up to its first suspension. Steals it, and returns as call_hook does. */
PRIVATE PyObject *start_awaiting(PyObject *awaitable);

/* lease.c */

typedef struct {
    PyObject_HEAD
    Shard *shard;           /* never NULL, never changed */
    _Atomic(Connection *) connection; /* written by the custodian, or for it under the lock */
    /* Set once, and kept until the lease dies, so that reading it can race with any release. */
    _Atomic(PyObject *) conn;
    _Atomic bool held; /* clearing it, by exchange, is the claim */
    _Atomic bool entered; /* setting it, by exchange, is the claim on the one `with` block */
    _Atomic int64_t _ops;
    PyObject *job; /* set before it is handed out, or never */
    PyObject *weakrefs;
} Lease;

PRIVATE PyObject *make_meta(Lease *lease, PyObject *time_left, double moment);
PRIVATE PyObject *lease_conn(Lease *lease, void *closure);
PRIVATE PyObject *lease_end(Lease *lease, PyObject *error);

/* What left a block, or None, from the three arguments of its exit. */
static inline PyObject *
what_left(PyObject *const *args)
{
    return args[1] == Py_None ? args[0] : args[1];
}

/* waiter.c */

/* All three are set when it is made. Only `lease` changes, when its caller has finished with it. */
typedef struct {
    PyObject_HEAD
    Shard *shard;
    PyObject *lease, *waker, *context;
    waiter in_queue;
} Waiter;

static inline Waiter *
waiter_of(waiter *in_queue)
{
    return in_queue ? (Waiter *)((char *)in_queue - offsetof(Waiter, in_queue)) : NULL;
}

/* With a thread's waker, and an empty lease. */
PRIVATE Waiter *new_thread_waiter(Shard *shard);
/* Sleep until woken, or for that long. False if a signal handler raised. */
PRIVATE bool waiter_sleep(Waiter *waiter, double seconds);
PRIVATE bool try_join(Waiter *waiter, double moment);
/* 1 if the lease's connection went to a waiter, 0 if it did not, -1 if it did and waking raised. */
PRIVATE int hand_off(Lease *lease, bool movable);

/* stacks.c */

PRIVATE PyObject *read_stacks(PyObject *module, PyObject *ignored);

/* pool.c */

typedef struct {
    PyObject_HEAD
    uint64_t serial; /* never 0 and never reused, unlike an address */
    PyObject *get_running_loop; /* its interpreter's; never NULL, never changed */
} Pool;

/* `loop` is the running loop, as an address to compare, for an AsyncPool; else NULL. */
PRIVATE PyObject *checkout(Pool *pool, const void *loop, PyObject *timeout);

#endif
