/* PoolBase and BlockingPoolBase: the twins of python/pool.py. */

typedef struct {
    PyObject_HEAD
    uint64_t serial; /* never 0 and never reused, unlike an address */
} Pool;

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
    if (shard == NULL || !expect(shard, &ShardType) || !ready((Shard *)shard)) {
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

/* Run the manager's check. Returns its trouble, or NULL. */
static PyObject *
recycle(Lease *lease, PyObject *time_left, double moment)
{
    PyObject *meta = make_meta(lease, time_left, moment);
    if (meta == NULL)
        return take_error();
    PyObject *conn = Py_NewRef(entry_conn(PEEK(lease->entry)));
    PyObject *trouble = call_hook(lease->shard, lease->shard->recycle, conn, meta);
    Py_DECREF(meta);
    Py_DECREF(conn);
    return trouble;
}

static PyObject *
slow_checkout(Pool *pool, PyObject *timeout, PyObject *lease, PyObject *trouble, PyObject *started)
{
    return PyObject_CallMethodObjArgs(
        (PyObject *)pool, names.checkout, timeout, lease, trouble, started, NULL);
}

static inline PyObject *
checkout(Pool *pool, const void *loop, PyObject *timeout)
{
    Shard *shard = find_shard(pool, loop);
    if (shard == NULL)
        return NULL;
    bool direct = shard->direct && (timeout == Py_Ellipsis || plain(timeout))
                  && (shard->recycle == NULL || !inside_lock(shard));
    PyObject *lent = direct ? lend(shard) : Py_NewRef(Py_None);
    Py_DECREF(shard); /* a lease keeps it alive */
    if (lent == NULL)
        return NULL;
    if (lent == Py_None) {
        Py_DECREF(lent);
        return slow_checkout(pool, timeout, Py_None, Py_None, Py_None);
    }

    Lease *lease = (Lease *)lent;
    PyObject *trouble = NULL;
    double moment = shard->coarse ? COARSE_NOW() + coarse_tick : now();
    if (shard->recycle != NULL && usable(gate_of(shard), PEEK(lease->entry), moment))
        trouble = recycle(lease, timeout == Py_Ellipsis ? shard->timeout : timeout, moment);
    if (trouble == NULL && hand_out(lease, moment))
        return lent;

    PyObject *started = PyFloat_FromDouble(shard->coarse ? now() : moment), *result = NULL;
    if (started != NULL)
        result = slow_checkout(pool, timeout, lent, trouble != NULL ? trouble : Py_None, started);
    Py_XDECREF(started);
    Py_XDECREF(trouble);
    Py_DECREF(lent);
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
    self->serial = atomic_fetch_add(&serials, 1) + 1;
#if PY_VERSION_HEX >= 0x030E0000
    /* Spares every `pool.acquire()` a write to the pool's shared reference count. */
    (void)PyUnstable_Object_EnableDeferredRefcount((PyObject *)self);
#endif
    return (PyObject *)self;
}

static PyTypeObject PoolType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shardpool._engine._native.PoolBase",
    .tp_basicsize = sizeof(Pool),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = pool_new,
    .tp_methods = (PyMethodDef[]){
        {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
        {0},
    },
};

static PyTypeObject BlockingPoolType = {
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
