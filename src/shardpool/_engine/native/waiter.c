/* WaiterBase and ThreadWaker, and the two steps that a saturated pool takes without Python.
 * The twins of python/waiter.py, and of the end of python/shard.py. */

#include "shard.h"

#if PY_VERSION_HEX < 0x030D0000
#define Py_IsFinalizing _Py_IsFinalizing
#endif

#define LONGEST_SLEEP 1e6

/* ThreadWaker */

typedef struct {
    PyObject_HEAD
    PyThread_type_lock asleep; /* held, but for the time between a wake and the wait that it ends */
    _Atomic bool woken;        /* setting it, by exchange, is the right to release that */
} Waker;

static PyObject *
waker_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(kwargs))
{
    Waker *self = (Waker *)type->tp_alloc(type, 0);
    if (self == NULL)
        return NULL;
    if ((self->asleep = PyThread_allocate_lock()) == NULL) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    (void)PyThread_acquire_lock(self->asleep, NOWAIT_LOCK);
    return (PyObject *)self;
}

static void
waker_dealloc(Waker *self)
{
    if (self->asleep != NULL)
        PyThread_free_lock(self->asleep);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *
waker_wake(Waker *self, PyObject *Py_UNUSED(ignored))
{
    if (!atomic_exchange(&self->woken, true))
        PyThread_release_lock(self->asleep);
    Py_RETURN_NONE;
}

static bool
waker_sleep(Waker *self, double seconds)
{
    PY_TIMEOUT_T microseconds = (PY_TIMEOUT_T)ceil(fmin(fmax(seconds, 0), LONGEST_SLEEP) * 1e6);
    PyLockStatus status;
    Py_BEGIN_ALLOW_THREADS
    status = PyThread_acquire_lock_timed(self->asleep, microseconds, 1);
    Py_END_ALLOW_THREADS
    if (status == PY_LOCK_ACQUIRED)
        atomic_store(&self->woken, false);
    return status != PY_LOCK_INTR || PyErr_CheckSignals() == 0;
}

static PyObject *
waker_wait(Waker *self, PyObject *argument)
{
    double seconds = PyFloat_AsDouble(argument);
    if ((seconds == -1.0 && PyErr_Occurred()) || !waker_sleep(self, seconds))
        return NULL;
    Py_RETURN_NONE;
}

PyTypeObject WakerType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shardpool._engine._native.ThreadWaker",
    .tp_basicsize = sizeof(Waker),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = waker_new,
    .tp_dealloc = (destructor)waker_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"wake", METHOD(waker_wake), METH_NOARGS, NULL},
        {"wait", METHOD(waker_wait), METH_O, NULL},
        {0},
    },
};

/* WaiterBase */

static Waiter *
new_waiter(PyTypeObject *type, Lease *lease, PyObject *waker)
{
    Waiter *self = (Waiter *)type->tp_alloc(type, 0);
    if (self != NULL) {
        self->shard = (Shard *)Py_NewRef(lease->shard);
        self->lease = Py_NewRef(lease);
        self->waker = Py_NewRef(waker);
        self->in_queue.shard = &self->shard->in_queue;
        if ((self->context = PyContext_CopyCurrent()) == NULL)
            Py_CLEAR(self);
    }
    return self;
}

Waiter *
new_thread_waiter(Shard *shard)
{
    Lease *lease = new_lease(shard->lease_type, shard);
    PyObject *waker = lease != NULL ? waker_new(&WakerType, NULL, NULL) : NULL;
    Waiter *self = waker != NULL ? new_waiter(shard->waiter_type, lease, waker) : NULL;
    Py_XDECREF(lease);
    Py_XDECREF(waker);
    return self;
}

bool
waiter_sleep(Waiter *self, double seconds)
{
    return waker_sleep((Waker *)self->waker, seconds);
}

/* Whether the caller may take the pool's lock. See PoolLock, in _state/lock.py. */
static bool
may_lock(Shard *shard)
{
    if (Py_IsFinalizing() || inherited(shard))
        return false;
    if (PyDict_GET_SIZE(shard->locking) == 0)
        return true;
    PyObject *thread = PyLong_FromUnsignedLong(PyThread_get_thread_ident());
    int inside = thread != NULL ? PyDict_Contains(shard->locking, thread) : -1;
    if (inside < 0)
        PyErr_Clear();
    Py_XDECREF(thread);
    return inside == 0;
}

bool
try_join(Waiter *self, double moment)
{
    WaitQueue *queue = self->shard->queue;
    if (!PEEK(queue->queue.saturated) || PEEK(self->in_queue.state) != WAITER_NEW
        || PEEK(self->shard->ended) || !may_lock(self->shard))
        return false;
    lock_queue(queue);
    bool joined = wait_queue_try_join(&queue->queue, &self->in_queue, moment);
    if (joined)
        Py_INCREF(self);
    wait_queue_unlock(&queue->queue);
    return joined;
}

int
hand_off(Lease *lease, bool movable)
{
    Shard *shard = lease->shard;
    wait_queue *queue = &shard->queue->queue;
    if (!PEEK(queue->queued) || PEEK(shard->ended) || PEEK(shard->has_owner_jobs)
        || !may_lock(shard))
        return 0;
    double moment = now();
    lock_queue(shard->queue);
    Waiter *taker = waiter_of(wait_queue_take_turn(queue, &shard->in_queue, movable));
    if (taker != NULL) {
        Connection *connection = atomic_exchange(&lease->connection, NULL);
        connection_move_to(connection, PEEK(taker->shard->id));
        atomic_store(&((Lease *)taker->lease)->connection, connection);
        wait_queue_move(queue, &taker->in_queue, WAITER_GRANTED, moment);
    }
    wait_queue_unlock(queue);
    if (taker == NULL)
        return 0;
    PyObject *woken = Py_IS_TYPE(taker->waker, &WakerType)
                          ? waker_wake((Waker *)taker->waker, NULL)
                          : PyObject_CallMethodNoArgs(taker->waker, names.wake);
    Py_DECREF(taker); /* the queue's reference */
    Py_XDECREF(woken);
    return woken != NULL ? 1 : -1;
}

static PyObject *
waiter_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    Lease *lease;
    PyObject *waker;
    if (!PyArg_ParseTuple(args, "O!O", &LeaseType, &lease, &waker))
        return NULL;
    return (PyObject *)new_waiter(type, lease, waker);
}

static int
waiter_traverse(Waiter *self, visitproc visit, void *arg)
{
    Py_VISIT(self->shard);
    Py_VISIT(self->lease);
    Py_VISIT(self->waker);
    Py_VISIT(self->context);
    return 0;
}

static void
waiter_dealloc(Waiter *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->lease);
    Py_XDECREF(self->waker);
    Py_XDECREF(self->context);
    Py_XDECREF(self->shard);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *
waiter_try_join(Waiter *self, PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(self->lease != NULL && try_join(self, now()));
}

static PyObject *
waiter_set_state(Waiter *self, PyObject *argument)
{
    int64_t state = PyLong_AsLongLong(argument), old = PEEK(self->in_queue.state);
    if (state == -1 && PyErr_Occurred())
        return NULL;
    if (!in_queue(old) && !in_queue(state)) {
        atomic_store(&self->in_queue.state, state);
        Py_RETURN_NONE;
    }
    if (self->lease == NULL)
        return PyErr_Format(PyExc_ValueError, "this waiter has finished");
    if (!in_queue(old))
        Py_INCREF(self);
    wait_queue_move(&self->shard->queue->queue, &self->in_queue, state, now());
    if (!in_queue(state))
        Py_DECREF(self); /* not the last, as the caller has one */
    Py_RETURN_NONE;
}

static PyObject *
waiter_start_clock(Waiter *self, PyObject *Py_UNUSED(ignored))
{
    int64_t before = self->in_queue.waits;
    if (PEEK(self->in_queue.state) == WAITER_QUEUED)
        wait_queue_start_clock(&self->in_queue, now());
    return PyBool_FromLong(before == 0 && self->in_queue.waits == 1);
}

static PyObject *
waiter_finish(Waiter *self, PyObject *Py_UNUSED(ignored))
{
    if (in_queue(PEEK(self->in_queue.state)))
        return PyErr_Format(PyExc_ValueError, "this waiter is still in the queue");
    Py_CLEAR(self->lease);
    Py_RETURN_NONE;
}

PyTypeObject WaiterType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shardpool._engine._native.WaiterBase",
    .tp_basicsize = sizeof(Waiter),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = waiter_new,
    .tp_traverse = (traverseproc)waiter_traverse,
    .tp_dealloc = (destructor)waiter_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"try_join", METHOD(waiter_try_join), METH_NOARGS, NULL},
        {"set_state", METHOD(waiter_set_state), METH_O, NULL},
        {"start_clock", METHOD(waiter_start_clock), METH_NOARGS, NULL},
        {"finish", METHOD(waiter_finish), METH_NOARGS, NULL},
        {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
        {0},
    },
    .tp_members = (PyMemberDef[]){
        {"shard", T_OBJECT_EX, offsetof(Waiter, shard), READONLY, NULL},
        {"lease", T_OBJECT_EX, offsetof(Waiter, lease), READONLY, NULL},
        {"waker", T_OBJECT_EX, offsetof(Waiter, waker), READONLY, NULL},
        {"context", T_OBJECT_EX, offsetof(Waiter, context), READONLY, NULL},
        {"turn", T_LONGLONG, offsetof(Waiter, in_queue.node.turn), 0, NULL},
        {"waits", T_LONGLONG, offsetof(Waiter, in_queue.waits), READONLY, NULL},
        {0},
    },
    .tp_getset = (PyGetSetDef[]){
        {"state", get_int, NULL, NULL, (void *)offsetof(Waiter, in_queue.state)},
        {0},
    },
};
