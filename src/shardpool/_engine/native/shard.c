/* ShardBase: the twin of python/shard.py. */

#include "shard.h"

bool
shard_ready(Shard *shard)
{
    if (flags_of(shard) != NULL)
        return true;
    PyErr_SetString(PyExc_TypeError, "the shard's __init__ was not called");
    return false;
}

PyObject *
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

/* As unless_none. Calls of the hook then spare its manager's shared reference count. */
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
        "id", "owner", "loop", "flags", "ring", "queue", "moves_freely", "direct",
        "announces", "coarse", "max_size", "min_idle", "timeout", "lease_type", "meta_type", "waiter_type",
        "recycle", "renew", "commit", "reset", "locking", "mark", "task_of", "job_variable", NULL,
    };
    long long id, owner, max_size, min_idle;
    int moves_freely, direct, announces, coarse;
    PyObject *loop, *flags, *ring, *queue, *timeout, *lease_type, *meta_type, *waiter_type;
    PyObject *recycle, *renew, *commit, *reset, *locking, *mark, *task_of, *job_variable;
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "LLOO!OO!ppppLLOO!O!O!OOOOO!OOO!", keywords, &id, &owner, &loop,
            &FlagsType, &flags, &ring, &WaitQueueType, &queue, &moves_freely, &direct, &announces,
            &coarse, &max_size, &min_idle, &timeout, &PyType_Type, &lease_type, &PyType_Type,
            &meta_type, &PyType_Type, &waiter_type, &recycle, &renew, &commit, &reset, &PyDict_Type,
            &locking, &mark, &task_of, &PyContextVar_Type, &job_variable)
        || (ring != Py_None && !expect(ring, &RingType)) || !expect_subtype(lease_type, &LeaseType)
        || !expect_subtype(meta_type, &PyTuple_Type) || !expect_subtype(waiter_type, &WaiterType))
        return -1;
    if (atomic_exchange(&self->initializing, true)) {
        PyErr_SetString(PyExc_TypeError, "the shard's __init__ was called twice");
        return -1;
    }
    if ((self->idle = PyList_New(0)) == NULL
        || (self->get_running_loop = import_from("asyncio", "_get_running_loop")) == NULL)
        return -1;
    self->task_of = Py_NewRef(task_of);
    self->job_variable = Py_NewRef(job_variable);
    self->loop = unless_none(loop);
    self->ring = (Ring *)unless_none(ring);
    self->queue = (WaitQueue *)Py_NewRef(queue);
    self->lease_type = (PyTypeObject *)Py_NewRef(lease_type);
    self->meta_type = (PyTypeObject *)Py_NewRef(meta_type);
    self->waiter_type = (PyTypeObject *)Py_NewRef(waiter_type);
    self->locking = Py_NewRef(locking);
    self->mark = Py_NewRef(mark);
    self->mark_byte = PyMemoryView_Check(mark) ? PyMemoryView_GET_BUFFER(mark)->buf : NULL;
    self->pid = PROCESS_ID();
    self->timeout = Py_NewRef(timeout);
    self->recycle = adopt_hook(recycle);
    self->renew = adopt_hook(renew);
    self->commit = adopt_hook(commit);
    self->reset = adopt_hook(reset);
    queue_shard_init(&self->in_queue, max_size);
    POKE(self->min_idle, min_idle);
    self->moves_freely = moves_freely;
    self->direct = direct;
    self->announces = announces;
    self->coarse = coarse;
    POKE(self->id, id);
    POKE(self->owner, owner);
    atomic_store(&self->flags, (Flags *)Py_NewRef(flags));
    return 0;
}

/* Every reference that a shard owns. None of them is cleared before it dies, so none is ever
 * stale: a cycle through a shard also passes through some Python object, which breaks it. */
#define SHARD_REFERENCES(self, ACTION)                                                           \
    do {                                                                                         \
        void *fixed[] = {PEEK(self->flags), self->ring,      self->queue,       self->idle,      \
                         self->lease_type,  self->meta_type, self->waiter_type, self->locking,   \
                         self->timeout,     self->mark,      self->recycle,     self->commit,    \
                         self->reset,       self->renew,     self->loop,                          \
                         self->task_of,     self->job_variable, self->get_running_loop};          \
        for (size_t i = 0; i < sizeof fixed / sizeof *fixed; i++)                                \
            ACTION((PyObject *)fixed[i]);                                                        \
        for (int slot = 0; slot < CACHE_SLOTS; slot++) {                                         \
            PyObject *connection = PEEK(self->cache.slots[slot]);                                \
            ACTION(connection);                                                                  \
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
    Py_XDECREF(self->last_task);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *
shard_grow(Shard *self, PyObject *Py_UNUSED(ignored))
{
    atomic_fetch_add(&self->in_queue.size, 1);
    Py_RETURN_NONE;
}

static PyObject *
try_grow(Shard *self, PyObject *Py_UNUSED(ignored))
{
    return shard_ready(self) ? PyBool_FromLong(shard_try_grow(&self->in_queue)) : NULL;
}

static PyObject *
shard_shrink(Shard *self, PyObject *Py_UNUSED(ignored))
{
    atomic_fetch_sub(&self->in_queue.size, 1);
    Py_RETURN_NONE;
}

static PyObject *
shard_drain(Shard *self, PyObject *Py_UNUSED(ignored))
{
    if (!shard_ready(self))
        return NULL;
    void *drained[CACHE_SLOTS];
    int count = cache_drain(&self->cache, drained), failed = 0;
    for (int i = 0; i < count; i++) {
        failed = failed || PyList_Append(self->idle, drained[i]);
        Py_DECREF((PyObject *)drained[i]);
    }
    return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *
shard_idle_count(Shard *self, void *Py_UNUSED(closure))
{
    return shard_ready(self) ? PyLong_FromLongLong(idle_count(self)) : NULL;
}

static PyObject *
shard_lend(Shard *self, PyObject *Py_UNUSED(ignored))
{
    return shard_ready(self) ? lend(self) : NULL;
}

PyTypeObject ShardType = {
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
        {"try_grow", METHOD(try_grow), METH_NOARGS, NULL},
        {"shrink", METHOD(shard_shrink), METH_NOARGS, NULL},
        {"drain", METHOD(shard_drain), METH_NOARGS, NULL},
        {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
        {"lend", METHOD(shard_lend), METH_NOARGS, NULL},
        {0},
    },
    .tp_members = (PyMemberDef[]){
        {"idle", T_OBJECT_EX, offsetof(Shard, idle), READONLY, NULL},
        {"loop", T_OBJECT, offsetof(Shard, loop), READONLY, NULL},
        {"lease_type", T_OBJECT_EX, offsetof(Shard, lease_type), READONLY, NULL},
        {"mark", T_OBJECT_EX, offsetof(Shard, mark), READONLY, NULL},
        {0},
    },
    .tp_getset = (PyGetSetDef[]){
        INT_FIELD(Shard, id),
        INT_FIELD(Shard, owner),
        INT_FIELD(Shard, ended),
        INT_FIELD(Shard, has_owner_jobs),
        INT_FIELD(Shard, acquires),
        INT_FIELD(Shard, unparked),
        INT_FIELD(Shard, min_idle),
        INT_FIELD(Shard, runs_jobs),
        {"max_size", get_int, set_int, NULL, (void *)offsetof(Shard, in_queue.max_size)},
        {"size", get_int, NULL, NULL, (void *)offsetof(Shard, in_queue.size)},
        {"waiting", get_int, NULL, NULL, (void *)offsetof(Shard, in_queue.waiting)},
        {"idle_count", (getter)shard_idle_count, NULL, NULL, NULL},
        {0},
    },
};
