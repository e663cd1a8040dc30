/* ShardBase: the twin of python/shard.py, which says what each field means. */

#define CACHE_SLOTS 32

#ifdef HAVE_FORK
#define PROCESS_ID() getpid()
#else
#define PROCESS_ID() 0
#endif

static PyTypeObject LeaseType;

typedef struct {
    PyObject_HEAD
    _Atomic bool initializing;

    /* Written once, by __init__, which publishes them by storing `gate` last. */
    _Atomic(Gate *) gate;
    Ring *ring;
    PyTypeObject *lease_type, *meta_type;
    PyObject *idle, *locking, *timeout;
    PyObject *recycle, *commit, *reset; /* NULL if not overridden */
    PyObject *loop;                     /* NULL unless it is an AsyncPool's */
    PyObject *thread;                   /* the first `owner`, as a key of `locking` */
    PyObject *mark;
    const volatile char *mark_byte; /* NULL unless the mark is a view of memory; then `pid` serves */
    int64_t pid, max_size, min_idle;
    bool parks, direct, coarse;

    _Atomic int64_t id, owner, busy, summoned, acquires, unparked;
    _Atomic int64_t size; /* changed by the owner, and by holders of the pool's lock */

    /* The owner fills slots upwards from `top`, which it alone writes. Anyone empties a slot, by
     * exchange, so the slots below `top` may have holes. */
    _Atomic int top;
    _Atomic(Entry *) cache[CACHE_SLOTS];
} Shard;

/* Moves on whenever a pointer that some thread remembers may have gone stale. */
static struct {
    char pad0[CACHE_LINE];
    _Atomic uint64_t value;
    char pad1[CACHE_LINE];
} epoch;

static PyObject *
module_forget_shards(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    atomic_fetch_add(&epoch.value, 1);
    Py_RETURN_NONE;
}

static inline Gate *
gate_of(Shard *shard)
{
    return atomic_load(&shard->gate);
}

static bool
ready(Shard *shard)
{
    if (gate_of(shard) != NULL)
        return true;
    PyErr_SetString(PyExc_TypeError, "the shard's __init__ was not called");
    return false;
}

static inline bool
awaited(Shard *shard)
{
    return atomic_load(&gate_of(shard)->busy) || atomic_load(&shard->busy);
}

static inline bool
diverted(Shard *shard)
{
    return awaited(shard) || atomic_load(&shard->summoned);
}

/* Whether a finalizer has brought the owner here from inside a pool's lock, where no hook may run. */
static inline bool
inside_lock(Shard *shard)
{
    return PyDict_GET_SIZE(shard->locking) && PyDict_Contains(shard->locking, shard->thread);
}

/* Whether this is a forked child's copy of the shard. */
static inline bool
inherited(Shard *shard)
{
    return shard->mark_byte != NULL ? !*shard->mark_byte : shard->pid != PROCESS_ID();
}

/* Whether the caller is the owner, and may run the hooks of a return. */
static inline bool
at_home(Shard *shard)
{
    if (inherited(shard))
        return false;
    if (shard->loop != NULL)
        return shard->loop == running_loop();
    if (PEEK(shard->owner) != (int64_t)PyThread_get_thread_ident())
        return false;
    return (shard->commit == NULL && shard->reset == NULL) || !inside_lock(shard);
}

/* Run an awaitable up to its first suspension. Steals it, and returns as call_hook does. */
static PyObject *
start_awaiting(PyObject *awaitable)
{
    PyObject *steps = awaitable, *first = NULL, *trouble = NULL;
    if (!PyCoro_CheckExact(awaitable)) {
        steps = PyObject_CallMethodNoArgs(awaitable, names.await);
        Py_DECREF(awaitable);
    }
    PySendResult sent = steps != NULL ? PyIter_Send(steps, Py_None, &first) : PYGEN_ERROR;
    if (sent == PYGEN_ERROR
        || (sent == PYGEN_NEXT && (trouble = PyTuple_Pack(2, steps, first)) == NULL))
        trouble = take_error();
    Py_XDECREF(first);
    Py_XDECREF(steps);
    return trouble;
}

/* Run a hook as far as it goes without awaiting. Returns its trouble, or NULL if it had none. */
static inline PyObject *
call_hook(Shard *shard, PyObject *hook, PyObject *conn, PyObject *meta)
{
    PyObject *args[] = {NULL, conn, meta};
    size_t count = (meta != NULL ? 2 : 1) | PY_VECTORCALL_ARGUMENTS_OFFSET;
    PyObject *result = PyObject_Vectorcall(hook, args + 1, count, NULL);
    if (result == NULL)
        return take_error();
    if (shard->loop != NULL)
        return start_awaiting(result);
    Py_DECREF(result);
    return NULL;
}

static inline int64_t
idle_count(Shard *shard)
{
    int64_t count = PyList_GET_SIZE(shard->idle);
    for (int slot = PEEK(shard->top); slot-- > 0;)
        count += PEEK(shard->cache[slot]) != NULL;
    return count;
}

static inline bool
try_grow(Shard *shard)
{
    int64_t size = atomic_load(&shard->size);
    while (size < shard->max_size) {
        if (atomic_compare_exchange_weak(&shard->size, &size, size + 1))
            return true;
    }
    return false;
}

/* As the owner, take the next connection if that needs no lock. A new reference, or NULL. */
static inline Entry *
take(Shard *shard)
{
    for (int slot = PEEK(shard->top); slot-- > 0;) {
        Entry *entry = atomic_exchange(&shard->cache[slot], NULL);
        POKE(shard->top, slot);
        if (entry != NULL)
            return entry;
    }
    if (shard->ring == NULL || !shard->parks || PyList_GET_SIZE(shard->idle) || !try_grow(shard))
        return NULL;
    Entry *entry = ring_pop(&shard->ring->ring);
    if (entry == NULL || !PyObject_TypeCheck(entry, &EntryType)) {
        atomic_fetch_sub(&shard->size, 1);
        Py_XDECREF(entry);
        return NULL;
    }
    int64_t id = PEEK(shard->id);
    POKE(entry->home, id);
    POKE(shard->unparked, PEEK(shard->unparked) + (PEEK(entry->opener) != id));
    return entry;
}

/* As the owner, put a connection away, or return false if that needs the lock.
 * Steals the reference if it succeeds. */
static inline bool
put(Shard *shard, Entry *entry, double moment)
{
    if (diverted(shard))
        return false;
    POKE(entry->idle_since, moment);
    if (shard->ring != NULL && idle_count(shard) >= shard->min_idle) {
        if (!shard->parks)
            return false;
        int64_t slot = ring_reserve(&shard->ring->ring);
        if (slot != NO_SLOT) {
            POKE(entry->home, PARKED);
            ring_publish(&shard->ring->ring, slot, entry);
            atomic_fetch_sub(&shard->size, 1);
            return true;
        }
    }
    int top = PEEK(shard->top);
    while (top > 0 && PEEK(shard->cache[top - 1]) == NULL)
        top--;
    Entry *empty = NULL;
    if (top == CACHE_SLOTS || !atomic_compare_exchange_strong(&shard->cache[top], &empty, entry))
        return false;
    POKE(shard->top, top + 1);
    return true;
}

static PyObject *
unless_none(PyObject *object)
{
    return object == Py_None ? NULL : Py_NewRef(object);
}

/* As unless_none. Calls of the hook then spare the reference count that its manager's users share. */
static PyObject *
adopt_hook(PyObject *hook)
{
#if PY_VERSION_HEX >= 0x030E0000
    if (PyMethod_Check(hook))
        (void)PyUnstable_Object_EnableDeferredRefcount(PyMethod_GET_SELF(hook));
#endif
    return unless_none(hook);
}

static bool
expect_subtype(PyObject *type, PyTypeObject *base)
{
    if (PyType_IsSubtype((PyTypeObject *)type, base))
        return true;
    PyErr_Format(PyExc_TypeError, "expected a subclass of %s", base->tp_name);
    return false;
}

static int
shard_init(Shard *self, PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {
        "id", "owner", "loop", "gate", "ring", "parks", "direct", "coarse", "max_size",
        "min_idle", "timeout", "lease_type", "meta_type", "recycle", "commit", "reset", "locking",
        "mark", NULL,
    };
    long long id, owner, max_size, min_idle;
    int parks, direct, coarse;
    PyObject *loop, *gate, *ring, *timeout, *lease_type, *meta_type;
    PyObject *recycle, *commit, *reset, *locking, *mark;
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "LLOO!OpppLLOO!O!OOOO!O", keywords, &id, &owner, &loop, &GateType, &gate,
            &ring, &parks, &direct, &coarse, &max_size, &min_idle, &timeout, &PyType_Type,
            &lease_type, &PyType_Type, &meta_type, &recycle, &commit, &reset, &PyDict_Type, &locking,
            &mark)
        || (ring != Py_None && !expect(ring, &RingType))
        || !expect_subtype(lease_type, &LeaseType) || !expect_subtype(meta_type, &PyTuple_Type))
        return -1;
    if (atomic_exchange(&self->initializing, true)) {
        PyErr_SetString(PyExc_TypeError, "the shard's __init__ was called twice");
        return -1;
    }
    if ((self->idle = PyList_New(0)) == NULL || (self->thread = PyLong_FromLongLong(owner)) == NULL)
        return -1;
    self->loop = unless_none(loop);
    self->ring = (Ring *)unless_none(ring);
    self->lease_type = (PyTypeObject *)Py_NewRef(lease_type);
    self->meta_type = (PyTypeObject *)Py_NewRef(meta_type);
    self->locking = Py_NewRef(locking);
    self->mark = Py_NewRef(mark);
    self->mark_byte = PyMemoryView_Check(mark) ? PyMemoryView_GET_BUFFER(mark)->buf : NULL;
    self->pid = PROCESS_ID();
    self->timeout = Py_NewRef(timeout);
    self->recycle = adopt_hook(recycle);
    self->commit = adopt_hook(commit);
    self->reset = adopt_hook(reset);
    self->max_size = max_size;
    self->min_idle = min_idle;
    self->parks = parks;
    self->direct = direct;
    self->coarse = coarse;
    POKE(self->id, id);
    POKE(self->owner, owner);
    atomic_store(&self->gate, (Gate *)Py_NewRef(gate));
    return 0;
}

/* Every reference that a shard owns. None of them is cleared before it dies, so none is ever
 * stale: a cycle through a shard also passes through some Python object, which breaks it. */
#define SHARD_REFERENCES(self, ACTION)                                                           \
    do {                                                                                         \
        void *fixed[] = {PEEK(self->gate), self->ring,    self->lease_type, self->meta_type,     \
                         self->idle,       self->locking, self->timeout,    self->recycle,       \
                         self->commit,     self->reset,   self->thread,     self->loop,          \
                         self->mark};                                                            \
        for (size_t i = 0; i < sizeof fixed / sizeof *fixed; i++)                                \
            ACTION((PyObject *)fixed[i]);                                                        \
        for (int slot = 0; slot < CACHE_SLOTS; slot++) {                                         \
            Entry *entry = PEEK(self->cache[slot]);                                              \
            ACTION(entry);                                                                       \
        }                                                                                        \
    } while (0)

static int
shard_traverse(Shard *self, visitproc visit, void *arg)
{
    SHARD_REFERENCES(self, Py_VISIT);
    return 0;
}

static void
shard_dealloc(Shard *self)
{
    atomic_fetch_add(&epoch.value, 1);
    PyObject_GC_UnTrack(self);
    SHARD_REFERENCES(self, Py_XDECREF);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *
shard_grow(Shard *self, PyObject *Py_UNUSED(ignored))
{
    atomic_fetch_add(&self->size, 1);
    Py_RETURN_NONE;
}

static PyObject *
shard_try_grow(Shard *self, PyObject *Py_UNUSED(ignored))
{
    return ready(self) ? PyBool_FromLong(try_grow(self)) : NULL;
}

static PyObject *
shard_shrink(Shard *self, PyObject *Py_UNUSED(ignored))
{
    atomic_fetch_sub(&self->size, 1);
    Py_RETURN_NONE;
}

static PyObject *
shard_drain(Shard *self, PyObject *Py_UNUSED(ignored))
{
    if (!ready(self))
        return NULL;
    for (int slot = 0; slot < CACHE_SLOTS; slot++) {
        if (atomic_load(&self->cache[slot]) == NULL)
            continue;
        Entry *entry = atomic_exchange(&self->cache[slot], NULL);
        if (entry == NULL)
            continue; /* the owner took it */
        int failed = PyList_Append(self->idle, (PyObject *)entry);
        Py_DECREF(entry);
        if (failed)
            return NULL;
    }
    Py_RETURN_NONE;
}

static PyObject *
shard_idle_count(Shard *self, void *Py_UNUSED(closure))
{
    return ready(self) ? PyLong_FromLongLong(idle_count(self)) : NULL;
}

static PyObject *lend(Shard *shard);

static PyObject *
shard_lend(Shard *self, PyObject *Py_UNUSED(ignored))
{
    return ready(self) ? lend(self) : NULL;
}

static PyTypeObject ShardType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shardpool._engine._native.ShardBase",
    .tp_basicsize = sizeof(Shard),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)shard_init,
    .tp_traverse = (traverseproc)shard_traverse,
    .tp_dealloc = (destructor)shard_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"grow", METHOD(shard_grow), METH_NOARGS, NULL},
        {"try_grow", METHOD(shard_try_grow), METH_NOARGS, NULL},
        {"shrink", METHOD(shard_shrink), METH_NOARGS, NULL},
        {"drain", METHOD(shard_drain), METH_NOARGS, NULL},
        {"lend", METHOD(shard_lend), METH_NOARGS, NULL},
        {0},
    },
    .tp_members = (PyMemberDef[]){
        {"idle", T_OBJECT_EX, offsetof(Shard, idle), READONLY, NULL},
        {"loop", T_OBJECT, offsetof(Shard, loop), READONLY, NULL},
        {"lease_type", T_OBJECT_EX, offsetof(Shard, lease_type), READONLY, NULL},
        {"max_size", T_LONGLONG, offsetof(Shard, max_size), READONLY, NULL},
        {0},
    },
    .tp_getset = (PyGetSetDef[]){
        INT_FIELD(Shard, id),
        INT_FIELD(Shard, owner),
        INT_FIELD(Shard, busy),
        INT_FIELD(Shard, summoned),
        INT_FIELD(Shard, acquires),
        INT_FIELD(Shard, unparked),
        INT_FIELD(Shard, size),
        {"idle_count", (getter)shard_idle_count, NULL, NULL, NULL},
        {0},
    },
};
