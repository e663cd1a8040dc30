/* BatchBase and Tally. batch.py documents them.
 *
 * Whoever moves `started` past an item owns it. A slot's outcome is the taker's once its state says
 * that it has settled. */

#include "tally.h"

enum { WATCHED = 1, RESULT = 2, FUTURE = 4 };

/* An object is cheapest to let go of on the thread that made it. So once a turn has been long
 * enough for this many items, they are small and quick, and are left for the taker to free. */
#define QUICK_ITEMS 256
#define TURN_SECONDS 0.001

struct slot {
    PyObject *item, *outcome;
    _Atomic int state;
};

typedef struct {
    PyObject_HEAD
    PyObject *fn, *context; /* these and the next four are set once */
    struct slot *slots;
    int star, ordered;
    _Atomic int64_t capacity;
    char gap1[CACHE_LINE];
    _Atomic int64_t size, listed;
    char gap2[CACHE_LINE];
    _Atomic int64_t released, started, settled; /* the last counts only if it is not ordered */
    char gap3[CACHE_LINE];
    _Atomic int64_t taken;
    char gap4[CACHE_LINE];
} Batch;

static int
batch_init(Batch *self, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    PyObject *fn, *context;
    int capacity, star, ordered;
    if (!PyArg_ParseTuple(args, "OippO", &fn, &capacity, &star, &ordered, &context))
        return -1;
    if (capacity < 1 || self->slots != NULL) {
        PyErr_SetString(PyExc_ValueError, "a batch is made once, with room for an item or more");
        return -1;
    }
    if ((self->slots = PyMem_Calloc((size_t)capacity, sizeof *self->slots)) == NULL) {
        PyErr_NoMemory();
        return -1;
    }
    self->fn = Py_NewRef(fn);
    self->context = unless_none(context);
    self->star = star;
    self->ordered = ordered;
    POKE(self->capacity, capacity);
    return 0;
}

static int64_t
first_in_use(Batch *self)
{
    return self->ordered ? PEEK(self->taken) : 0;
}

static int
batch_traverse(Batch *self, visitproc visit, void *arg)
{
    Py_VISIT(self->fn);
    Py_VISIT(self->context);
    for (int64_t index = first_in_use(self); index < PEEK(self->size); index++) {
        Py_VISIT(self->slots[index].item);
        Py_VISIT(self->slots[index].outcome);
    }
    return 0;
}

static int
batch_clear(Batch *self)
{
    int64_t size = atomic_exchange(&self->size, 0);
    POKE(self->capacity, 0);
    POKE(self->released, 0);
    for (int64_t index = first_in_use(self); index < size; index++) {
        Py_CLEAR(self->slots[index].item);
        Py_CLEAR(self->slots[index].outcome);
    }
    Py_CLEAR(self->fn);
    Py_CLEAR(self->context);
    return 0;
}

static void
batch_dealloc(Batch *self)
{
    PyObject_GC_UnTrack(self);
    batch_clear(self);
    PyMem_Free(self->slots);
    Py_TYPE(self)->tp_free(self);
}

/* Reading. */

static PyObject *
batch_fill(Batch *self, PyObject *args)
{
    PyObject *items;
    long long count;
    if (!PyArg_ParseTuple(args, "OL", &items, &count))
        return NULL;
    if (!PyIter_Check(items))
        return PyErr_Format(PyExc_TypeError, "a batch is filled from an iterator");
    for (int64_t size = PEEK(self->size); count-- > 0 && size < PEEK(self->capacity);) {
        if ((self->slots[size].item = PyIter_Next(items)) == NULL)
            return PyErr_Occurred() ? NULL : Py_NewRef(Py_False);
        atomic_store(&self->size, ++size);
        if (!atomic_load(&self->listed))
            break;
    }
    Py_RETURN_TRUE;
}

static PyObject *
batch_release(Batch *self, PyObject *Py_UNUSED(ignored))
{
    int64_t size = atomic_load(&self->size);
    return PyLong_FromLongLong(size - atomic_exchange(&self->released, size));
}

/* Running and dropping. */

static PyObject *
get_ready(Batch *self, void *Py_UNUSED(closure))
{
    int64_t started = atomic_load(&self->started);
    return PyLong_FromLongLong(atomic_load(&self->released) - started);
}

static struct slot *
claim(Batch *self)
{
    int64_t index = PEEK(self->started);
    while (index < atomic_load(&self->released)) {
        if (atomic_compare_exchange_weak(&self->started, &index, index + 1))
            return &self->slots[index];
    }
    return NULL;
}

/* Steals the outcome. False if waking the taker raised. */
static bool
publish(Batch *self, struct slot *slot, PyObject *outcome, int kind)
{
    if (!self->ordered)
        slot = &self->slots[atomic_fetch_add(&self->settled, 1)];
    slot->outcome = outcome;
    if (!(atomic_exchange(&slot->state, kind) & WATCHED))
        return true;
    PyObject *woken = PyObject_CallMethodNoArgs((PyObject *)self, names.wake);
    Py_XDECREF(woken);
    return woken != NULL;
}

/* The item's result, or its future if that is what `kind` then says. */
static PyObject *
call(Batch *self, PyObject *item, Tally *thread, int *kind)
{
    if (self->star && !expect(item, &PyTuple_Type))
        return NULL;
    PyObject *result =
        self->star ? PyObject_Call(self->fn, item, NULL) : PyObject_CallOneArg(self->fn, item);
    if (result != NULL && !PyCoro_CheckExact(result)) {
        POKE(thread->completed, PEEK(thread->completed) + 1);
        if (PEEK(thread->has_scope))
            Py_XDECREF(PyObject_CallMethodNoArgs((PyObject *)thread, names.end_job));
        if (PyErr_Occurred())
            Py_CLEAR(result);
        return result;
    }
    PyObject *raised = result == NULL ? Py_True : Py_False;
    PyObject *outcome = result == NULL ? take_error() : result;
    PyObject *future =
        PyObject_CallMethodObjArgs((PyObject *)self, names.settle, thread, outcome, raised, NULL);
    Py_DECREF(outcome);
    *kind = FUTURE;
    return future;
}

static PyObject *
call_in_context(Batch *self, PyObject *item, Tally *thread, int *kind)
{
    PyObject *copy = PyContext_Copy(self->context), *outcome = NULL;
    if (copy != NULL && PyContext_Enter(copy) == 0) {
        outcome = call(self, item, thread, kind);
        if (PyContext_Exit(copy) < 0)
            Py_CLEAR(outcome);
    }
    Py_XDECREF(copy);
    return outcome;
}

static PyObject *
batch_run(Batch *self, PyObject *args)
{
    Tally *thread;
    long long count;
    if (!PyArg_ParseTuple(args, "O!L", &TallyType, &thread, &count))
        return NULL;
    struct slot *slot;
    double began = coarse_now(&thread->clock), ends = began + TURN_SECONDS;
    for (int64_t ran = 0; ran < count && began < ends && (slot = claim(self)) != NULL; ran++) {
        int kind = RESULT;
        count_start(thread, began);
        PyObject *outcome =
            (self->context ? call_in_context : call)(self, slot->item, thread, &kind);
        if (ran < QUICK_ITEMS)
            Py_CLEAR(slot->item);
        if (outcome == NULL || !publish(self, slot, outcome, kind))
            return NULL;
        began = coarse_now(&thread->clock);
    }
    Py_RETURN_NONE;
}

static PyObject *
batch_drop(Batch *self, PyObject *future)
{
    int64_t dropped = 0;
    for (struct slot *slot; (slot = claim(self)) != NULL; dropped++) {
        if (!publish(self, slot, Py_NewRef(future), FUTURE))
            return NULL;
    }
    return PyLong_FromLongLong(dropped);
}

/* Taking. */

static int
state_at(Batch *self, int64_t index)
{
    return index < PEEK(self->capacity) ? atomic_load(&self->slots[index].state) : 0;
}

/* Even threads that wrongly share a map's iterator must not both get one reference. */
static PyObject *
take(Batch *self, int kind)
{
    int64_t taken = PEEK(self->taken);
    if (!(state_at(self, taken) & kind)
        || !atomic_compare_exchange_strong(&self->taken, &taken, taken + 1))
        return NULL;
    struct slot *slot = &self->slots[taken];
    PyObject *outcome = slot->outcome;
    slot->outcome = NULL;
    if (self->ordered)
        Py_CLEAR(slot->item);
    return outcome;
}

static PyObject *
batch_next(Batch *self)
{
    return take(self, RESULT);
}

static PyObject *
batch_take_future(Batch *self, PyObject *Py_UNUSED(ignored))
{
    PyObject *future = take(self, FUTURE);
    return future != NULL ? future : Py_NewRef(Py_None);
}

static PyObject *
batch_done(Batch *self, PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(state_at(self, PEEK(self->taken)) & (RESULT | FUTURE));
}

static PyObject *
batch_watch_next(Batch *self, PyObject *Py_UNUSED(ignored))
{
    int64_t taken = PEEK(self->taken);
    if (taken < PEEK(self->capacity))
        atomic_fetch_or(&self->slots[taken].state, WATCHED);
    Py_RETURN_NONE;
}

#define READ_ONLY(name) {#name, get_int, NULL, NULL, (void *)offsetof(Batch, name)}

PyTypeObject BatchType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shardpool._engine._native.BatchBase",
    .tp_basicsize = sizeof(Batch),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)batch_init,
    .tp_traverse = (traverseproc)batch_traverse,
    .tp_clear = (inquiry)batch_clear,
    .tp_dealloc = (destructor)batch_dealloc,
    .tp_iter = PyObject_SelfIter,
    .tp_iternext = (iternextfunc)batch_next,
    .tp_getset = (PyGetSetDef[]){
        READ_ONLY(capacity), READ_ONLY(size), READ_ONLY(released), READ_ONLY(taken),
        INT_FIELD(Batch, listed),
        {"ready", (getter)get_ready, NULL, NULL, NULL},
        {0},
    },
    .tp_methods = (PyMethodDef[]){
        {"fill", METHOD(batch_fill), METH_VARARGS, NULL},
        {"release", METHOD(batch_release), METH_NOARGS, NULL},
        {"run", METHOD(batch_run), METH_VARARGS, NULL},
        {"drop", METHOD(batch_drop), METH_O, NULL},
        {"done", METHOD(batch_done), METH_NOARGS, NULL},
        {"watch_next", METHOD(batch_watch_next), METH_NOARGS, NULL},
        {"take_future", METHOD(batch_take_future), METH_NOARGS, NULL},
        {0},
    },
};

PyTypeObject TallyType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shardpool._engine._native.Tally",
    .tp_basicsize = sizeof(Tally),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_getset = (PyGetSetDef[]){
        INT_FIELD(Tally, started), INT_FIELD(Tally, completed), INT_FIELD(Tally, failed),
        INT_FIELD(Tally, cancelled), INT_FIELD(Tally, has_scope), FLOAT_FIELD(Tally, began),
        {0},
    },
};
