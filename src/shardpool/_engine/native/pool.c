/* PoolBase and BlockingPoolBase: the twins of python/pool.py. */

#include "shard.h"

#ifdef HAVE_POLL
#include <poll.h>
#endif

/* Looking in the pool's threading.local would write reference counts that all threads share, so
 * each thread remembers its shards here. The pointers are borrowed; `epoch` says if they hold. */
#define REMEMBERED 16
static _Thread_local struct memory {
    uint64_t serial, epoch;
    const void *loop; /* a shard keeps its loop alive, so the address is not reused in its epoch */
    Shard *shard;
} remembered[REMEMBERED];

/* A new reference to the shard of the calling thread, or of `loop` if that is not NULL. */
static inline Shard *
find_shard(Pool *pool, const void *loop)
{
    struct memory *memory = &remembered[pool->serial % REMEMBERED];
    uint64_t current = atomic_load(&epoch.value);
    if (memory->serial == pool->serial && memory->epoch == current && memory->loop == loop
        && !inherited(memory->shard))
        return (Shard *)Py_NewRef(memory->shard);
    PyObject *shard = PyObject_CallMethodNoArgs((PyObject *)pool, names.shard);
    if (shard == NULL || !expect(shard, &ShardType) || !shard_ready((Shard *)shard)) {
        Py_XDECREF(shard);
        return NULL;
    }
    *memory = (struct memory){pool->serial, current, loop, (Shard *)shard};
    return (Shard *)shard;
}

#define LONGEST_PLAIN 1e6

/* Whether a timeout is valid as it stands. The slow path converts or refuses the rest. */
static inline bool
plain(PyObject *timeout)
{
    int overflow;
    double seconds = PyFloat_CheckExact(timeout)  ? PyFloat_AS_DOUBLE(timeout)
                     : PyLong_CheckExact(timeout) ? PyLong_AsLongAndOverflow(timeout, &overflow)
                                                  : -1;
    return timeout == Py_None || (seconds >= 0 && seconds <= LONGEST_PLAIN);
}

/* Whether the connection's FastPath says that the manager's check would find nothing. */
static inline bool
quiet(Connection *connection, double moment)
{
#ifdef HAVE_POLL
    struct pollfd socket = {.fd = (int)PEEK(connection->descriptor), .events = POLLIN};
    double idle_for = fmax(moment - PEEK(connection->idle_since), 0);
    return socket.fd >= 0 && idle_for < PEEK(connection->ping_after) && poll(&socket, 1, 0) == 0;
#else
    return false;
#endif
}

/* Run the manager's check. Returns its trouble, or NULL. */
static PyObject *
recycle(Lease *lease, PyObject *time_left, double moment)
{
    PyObject *meta = make_meta(lease, time_left, moment);
    if (meta == NULL)
        return take_error();
    PyObject *conn = Py_NewRef(conn_of(PEEK(lease->connection)));
    PyObject *trouble = call_hook(lease->shard, lease->shard->recycle, conn, meta);
    Py_DECREF(meta);
    Py_DECREF(conn);
    return trouble;
}

static PyObject *
or_none(void *object)
{
    return object != NULL ? object : Py_None;
}

/* Leave the rest to Python. Each of the last three may be NULL. */
static PyObject *
slow_checkout(Pool *pool, PyObject *timeout, double started, Lease *lease, PyObject *trouble,
              Waiter *waiter)
{
    PyObject *moment = PyFloat_FromDouble(started), *result = NULL;
    if (moment != NULL)
        result = PyObject_CallMethodObjArgs(
            (PyObject *)pool, names.checkout, timeout, moment, or_none(lease), or_none(trouble),
            or_none(waiter), NULL);
    Py_XDECREF(moment);
    return result;
}

/* Check the lease's connection and hand it out. If not, `*trouble` is set if the check met any. */
static inline bool
check_and_hand_out(Lease *lease, PyObject *time_left, double moment, PyObject **trouble)
{
    Shard *shard = lease->shard;
    Connection *connection = PEEK(lease->connection);
    if (shard->recycle != NULL && usable(flags_of(shard), connection, moment)
        && !quiet(connection, moment))
        *trouble = recycle(lease, time_left, moment);
    int handed = *trouble == NULL ? hand_out(lease, moment) : 0;
    if (handed < 0)
        *trouble = take_error();
    return handed > 0;
}

static bool
announce_wait(Shard *shard, double seconds)
{
    PyObject *length = PyFloat_FromDouble(seconds);
    PyObject *result =
        length != NULL ? PyObject_CallMethodOneArg((PyObject *)shard, names.waited, length) : NULL;
    Py_XDECREF(length);
    Py_XDECREF(result);
    return result != NULL;
}

/* A waiter that has joined the queue: sleep once, and take what a return has handed it. */
static PyObject *
await_hand_off(Pool *pool, Waiter *waiter, PyObject *timeout, double seconds, double started)
{
    if (!waiter_sleep(waiter, seconds))
        return NULL;
    Lease *lease = (Lease *)waiter->lease;
    if (atomic_load(&waiter->in_queue.state) != WAITER_GRANTED || PEEK(lease->connection) == NULL)
        return slow_checkout(pool, timeout, started, lease, NULL, waiter);
    double moment = now(), left = started + seconds - moment;
    PyObject *time_left = isinf(left) ? Py_NewRef(Py_None) : PyFloat_FromDouble(fmax(left, 0));
    if (time_left == NULL)
        return NULL;
    PyObject *trouble = NULL, *result = (PyObject *)lease;
    if (!check_and_hand_out(lease, time_left, moment, &trouble))
        result = slow_checkout(pool, timeout, started, lease, trouble, waiter);
    else if (waiter->shard->announces && !announce_wait(waiter->shard, moment - started))
        result = NULL;
    else
        waiter->lease = NULL; /* its reference is now the result's */
    Py_DECREF(time_left);
    Py_XDECREF(trouble);
    return result;
}

/* Nothing is at hand. A thread that can only wait for a return does so without running Python. */
static PyObject *
miss(Pool *pool, Shard *shard, PyObject *timeout)
{
    PyObject *limit = timeout == Py_Ellipsis ? shard->timeout : timeout;
    double started = now(), seconds = limit == Py_None ? INFINITY : PyFloat_AsDouble(limit);
    if (seconds == -1.0 && PyErr_Occurred())
        return NULL;
    if (!shard->moves_freely || seconds == 0 || !PEEK(shard->queue->queue.saturated))
        return slow_checkout(pool, timeout, started, NULL, NULL, NULL);
    if (may_be_job(shard)) { /* only the slow path's wait ends when a job is cancelled */
        PyObject *job = PyObject_CallMethodNoArgs((PyObject *)shard, names.current_job);
        Py_XDECREF(job);
        if (job != Py_None)
            return job != NULL ? slow_checkout(pool, timeout, started, NULL, NULL, NULL) : NULL;
    }
    Waiter *waiter = new_thread_waiter(shard);
    if (waiter == NULL)
        return NULL;
    PyObject *result = try_join(waiter, started)
                           ? await_hand_off(pool, waiter, timeout, seconds, started)
                           : slow_checkout(pool, timeout, started, NULL, NULL, NULL);
    /* A signal handler may have raised before Python could see to the waiter. */
    if (result == NULL && atomic_load(&waiter->in_queue.state) != WAITER_NEW) {
        PyObject *error = take_error();
        Py_XDECREF(PyObject_CallMethodOneArg((PyObject *)shard, names.give_up, (PyObject *)waiter));
        restore_error(error);
    }
    Py_DECREF(waiter);
    return result;
}

#if defined(Py_GIL_DISABLED) && PY_VERSION_HEX < 0x030E0000
/* On 3.13t each `pool.acquire()` writes the reference counts of the pool and its `__dict__`, so a
 * second thread gains nothing. Once another thread than its maker has used a pool this often, both
 * are made immortal. */
#define BUSY_AFTER 0xffff

/* Called while the other threads stand still, as none may be halfway through a count. */
static int
make_immortal(PyObject *Py_UNUSED(first), void *objects)
{
    for (PyObject **each = objects; *each != NULL; each++) {
        if (((*each)->ob_ref_shared & 3) == _Py_REF_QUEUED) /* its maker is about to count anew */
            break;
        (*each)->ob_tid = _Py_UNOWNED_TID;
        (*each)->ob_ref_local = _Py_IMMORTAL_REFCNT_LOCAL;
        (*each)->ob_ref_shared = 0;
        PyObject_GC_UnTrack(*each);
    }
    return 0; /* visit no other object */
}

static inline void
note_use(Pool *pool, Shard *shard)
{
    if ((PEEK(shard->acquires) & BUSY_AFTER) != BUSY_AFTER || _Py_IsImmortal(pool)
        || _Py_IsOwnedByCurrentThread((PyObject *)pool))
        return;
    PyObject *objects[] = {(PyObject *)pool, PyObject_GenericGetDict((PyObject *)pool, NULL), NULL};
    if (objects[1] == NULL)
        PyErr_Clear();
    PyUnstable_GC_VisitObjects(make_immortal, objects);
    Py_XDECREF(objects[1]);
}
#else
#define note_use(pool, shard)
#endif

PyObject *
checkout(Pool *pool, const void *loop, PyObject *timeout)
{
    Shard *shard = find_shard(pool, loop);
    if (shard == NULL)
        return NULL;
    note_use(pool, shard);
    bool direct = shard->direct && (timeout == Py_Ellipsis || plain(timeout))
                  && (shard->recycle == NULL || !inside_lock(shard));
    PyObject *result = direct ? lend(shard) : slow_checkout(pool, timeout, now(), NULL, NULL, NULL);
    if (result == Py_None)
        Py_SETREF(result, miss(pool, shard, timeout));
    else if (result != NULL && direct) {
        Lease *lease = (Lease *)result;
        PyObject *time_left = timeout == Py_Ellipsis ? shard->timeout : timeout, *trouble = NULL;
        double moment = shard->coarse ? coarse_now(&shard->clock) + coarse_tick : now();
        if (!check_and_hand_out(lease, time_left, moment, &trouble)) {
            double started = shard->coarse ? now() : moment;
            Py_SETREF(result, slow_checkout(pool, timeout, started, lease, trouble, NULL));
            Py_XDECREF(trouble);
        }
        else if (shard->coarse)
            POKE(PEEK(lease->connection)->leased_at, moment - coarse_tick);
    }
    Py_DECREF(shard);
    return result;
}

static PyObject *
pool_acquire(Pool *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    Py_ssize_t named = keywords != NULL ? PyTuple_GET_SIZE(keywords) : 0;
    if (count + named > 1
        || (named && PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(keywords, 0), "timeout")))
        return PyErr_Format(PyExc_TypeError, "acquire() takes only one argument, timeout");
    return checkout(self, NULL, count + named ? args[0] : Py_Ellipsis);
}

static PyObject *
pool_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(kwargs))
{
    static _Atomic uint64_t serials;
    Pool *self = (Pool *)type->tp_alloc(type, 0);
    if (self == NULL)
        return NULL;
    if ((self->get_running_loop = import_from("asyncio", "_get_running_loop")) == NULL) {
        Py_DECREF(self);
        return NULL;
    }
    self->serial = atomic_fetch_add(&serials, 1) + 1;
#if PY_VERSION_HEX >= 0x030E0000
    /* Spares every `pool.acquire()` a write to the pool's shared reference count. */
    (void)PyUnstable_Object_EnableDeferredRefcount((PyObject *)self);
#endif
    return (PyObject *)self;
}

static void
pool_dealloc(Pool *self)
{
    Py_XDECREF(self->get_running_loop);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject PoolType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shardpool._engine._native.PoolBase",
    .tp_basicsize = sizeof(Pool),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = pool_new,
    .tp_dealloc = (destructor)pool_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
        {0},
    },
};

PyTypeObject BlockingPoolType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shardpool._engine._native.BlockingPoolBase",
    .tp_base = &PoolType,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_methods = (PyMethodDef[]){
        {"acquire", METHOD(pool_acquire), METH_FASTCALL | METH_KEYWORDS,
         "acquire($self, /, timeout=...)\n--\n\n"
         "Return a lease on a connection, to use in a `with` block or to `release()`.\n\n"
         "`timeout` overrides `acquire_timeout`; None waits for ever, and 0 never waits. Raises\n"
         "`PoolTimeout`, `PoolClosed`, `TooManyWaiters`, or whatever this call's own dial raised."},
        {0},
    },
};
