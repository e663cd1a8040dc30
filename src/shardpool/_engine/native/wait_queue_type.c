/* WaitQueue: wait_queue.h as a Python type. It is its own `lock`.
 *
 * The collector does not look inside it. Closing a pool, as dropping it does, empties its queue. */

#include "shard.h"

void
lock_queue(WaitQueue *self)
{
    if (wait_queue_try_lock(&self->queue))
        return;
    Py_BEGIN_ALLOW_THREADS
    wait_queue_lock(&self->queue);
    Py_END_ALLOW_THREADS
}

static PyObject *
queue_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    long long max_waiters;
    PyObject *listed;
    double bounds[WAIT_BUCKETS];
    if (!PyArg_ParseTuple(args, "LO!", &max_waiters, &PyTuple_Type, &listed))
        return NULL;
    if (PyTuple_GET_SIZE(listed) != WAIT_BUCKETS)
        return PyErr_Format(PyExc_ValueError, "expected %d bounds", WAIT_BUCKETS);
    for (int i = 0; i < WAIT_BUCKETS; i++) {
        if ((bounds[i] = PyFloat_AsDouble(PyTuple_GET_ITEM(listed, i))) == -1.0 && PyErr_Occurred())
            return NULL;
    }
    WaitQueue *self = (WaitQueue *)type->tp_alloc(type, 0);
    if (self != NULL)
        wait_queue_init(&self->queue, max_waiters, bounds);
    return (PyObject *)self;
}

static PyObject *
queue_enter(WaitQueue *self, PyObject *Py_UNUSED(ignored))
{
    lock_queue(self);
    Py_RETURN_NONE;
}

static PyObject *
queue_exit(WaitQueue *self, PyObject *const *Py_UNUSED(args), Py_ssize_t Py_UNUSED(count))
{
    wait_queue_unlock(&self->queue);
    Py_RETURN_NONE;
}

static PyObject *
waiter_or_none(waiter *found)
{
    return Py_NewRef(found != NULL ? (PyObject *)waiter_of(found) : Py_None);
}

static PyObject *
queue_first(WaitQueue *self, PyObject *Py_UNUSED(ignored))
{
    return waiter_or_none(wait_queue_first(&self->queue, false));
}

static PyObject *
queue_first_queued(WaitQueue *self, PyObject *Py_UNUSED(ignored))
{
    return waiter_or_none(wait_queue_first(&self->queue, true));
}

static PyObject *
queue_first_in(WaitQueue *Py_UNUSED(self), PyObject *shard)
{
    if (!expect(shard, &ShardType) || !shard_ready((Shard *)shard))
        return NULL;
    return waiter_or_none(wait_queue_first_in(&((Shard *)shard)->in_queue));
}

static PyObject *
queue_all_in(WaitQueue *Py_UNUSED(self), PyObject *shard)
{
    if (!expect(shard, &ShardType) || !shard_ready((Shard *)shard))
        return NULL;
    queue_shard *listed = &((Shard *)shard)->in_queue;
    PyObject *all = PyList_New(0);
    for (node *at = listed->waiters.next; all != NULL && at != &listed->waiters; at = at->next) {
        if (PyList_Append(all, (PyObject *)waiter_of((waiter *)at)) < 0)
            Py_CLEAR(all);
    }
    return all;
}

static PyObject *
queue_lock(PyObject *self, void *Py_UNUSED(closure))
{
    return Py_NewRef(self);
}

static PyObject *
queue_wait_counts(WaitQueue *self, void *Py_UNUSED(closure))
{
    PyObject *counts = PyList_New(WAIT_BUCKETS);
    for (int i = 0; counts != NULL && i < WAIT_BUCKETS; i++) {
        PyObject *count = PyLong_FromLongLong(self->queue.wait_counts[i]);
        if (count == NULL)
            Py_CLEAR(counts);
        else
            PyList_SET_ITEM(counts, i, count);
    }
    return counts;
}

#define QUEUE_FIELD(name, set) {#name, get_int, set, NULL, (void *)offsetof(WaitQueue, queue.name)}

PyTypeObject WaitQueueType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shardpool._engine._native.WaitQueue",
    .tp_basicsize = sizeof(WaitQueue),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = queue_new,
    .tp_methods = (PyMethodDef[]){
        {"__enter__", METHOD(queue_enter), METH_NOARGS, NULL},
        {"__exit__", METHOD(queue_exit), METH_FASTCALL, NULL},
        {"first", METHOD(queue_first), METH_NOARGS, NULL},
        {"first_queued", METHOD(queue_first_queued), METH_NOARGS, NULL},
        {"first_in", METHOD(queue_first_in), METH_O, NULL},
        {"all_in", METHOD(queue_all_in), METH_O, NULL},
        {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
        {0},
    },
    .tp_members = (PyMemberDef[]){
        {"joined", T_LONGLONG, offsetof(WaitQueue, queue.joined), READONLY, NULL},
        {"wait_seconds", T_DOUBLE, offsetof(WaitQueue, queue.wait_seconds), READONLY, NULL},
        {0},
    },
    .tp_getset = (PyGetSetDef[]){
        {"lock", queue_lock, NULL, NULL, NULL},
        {"wait_counts", (getter)queue_wait_counts, NULL, NULL, NULL},
        QUEUE_FIELD(saturated, set_int),
        QUEUE_FIELD(max_waiters, set_int),
        QUEUE_FIELD(pending, NULL),
        QUEUE_FIELD(queued, NULL),
        {0},
    },
};
