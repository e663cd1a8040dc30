/* BatchBase and Tally. python/batch.py documents them.
 *
 * An item's state is its only lock. Whoever moves it from UNSTARTED owns the outcome until the
 * state says that it has settled, and from then on the whole slot is the taker's. */

#include "engine.h"

enum { UNSTARTED = 0, WATCHED = 1, CLAIMED = 2, RESULT = 4, FUTURE = 8 };

struct slot {
    PyObject *item; /* NULL once it has run, unless the batch keeps its items */
    PyObject *outcome;
    _Atomic int state;
};

typedef struct {
    PyObject_HEAD
    PyObject *fn, *context; /* these and the next four are set once */
    struct slot *slots;
    int star, keep;
    _Atomic int64_t capacity;
    _Atomic int64_t size; /* written by extend */
    _Atomic int64_t low;  /* no earlier item is unstarted; anyone writes */
    char gap[CACHE_LINE];
    _Atomic int64_t taken; /* written by the taker */
    char after[CACHE_LINE];
} Batch;

static int
batch_init(Batch *self, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    PyObject *fn, *context;
    int capacity, star, keep;
    if (!PyArg_ParseTuple(args, "OippO", &fn, &capacity, &star, &keep, &context))
        return -1;
    if (context != Py_None && !expect(context, &PyContext_Type))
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
    self->keep = keep;
    POKE(self->capacity, capacity);
    return 0;
}

static int
batch_traverse(Batch *self, visitproc visit, void *arg)
{
    Py_VISIT(self->fn);
    Py_VISIT(self->context);
    for (int64_t index = PEEK(self->taken); index < PEEK(self->size); index++) {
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
    for (int64_t index = PEEK(self->taken); index < size; index++) {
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

static PyObject *
batch_extend(Batch *self, PyObject *items)
{
    if (!expect(items, &PyList_Type))
        return NULL;
    int64_t size = PEEK(self->size), count = PyList_GET_SIZE(items);
    if (count > PEEK(self->capacity) - size)
        return PyErr_Format(PyExc_ValueError, "the batch has no room for these items");
    for (int64_t index = 0; index < count; index++)
        self->slots[size + index].item = Py_NewRef(PyList_GET_ITEM(items, index));
    atomic_store(&self->size, size + count);
    Py_RETURN_NONE;
}

/* Running and dropping. */

static PyObject *
batch_first_unstarted(Batch *self, PyObject *Py_UNUSED(ignored))
{
    int64_t index = PEEK(self->low), size = atomic_load(&self->size);
    while (index < size && atomic_load(&self->slots[index].state) & CLAIMED)
        index++;
    POKE(self->low, index);
    return index < size ? PyLong_FromLongLong(index) : Py_NewRef(Py_None);
}

static bool
claim(struct slot *slot)
{
    return !(PEEK(slot->state) & CLAIMED) && !(atomic_fetch_or(&slot->state, CLAIMED) & CLAIMED);
}

/* Steals the outcome. False if waking the taker raised. */
static bool
publish(Batch *self, struct slot *slot, PyObject *outcome, int kind)
{
    slot->outcome = outcome;
    if (!(atomic_exchange(&slot->state, CLAIMED | kind) & WATCHED))
        return true;
    PyObject *woken = PyObject_CallMethodNoArgs((PyObject *)self, names.wake);
    Py_XDECREF(woken);
    return woken != NULL;
}

/* The item's result, or its future if that is what `kind` then says. */
static PyObject *
call(Batch *self, PyObject *item, int *kind)
{
    if (self->star && !expect(item, &PyTuple_Type))
        return NULL;
    PyObject *result =
        self->star ? PyObject_Call(self->fn, item, NULL) : PyObject_CallOneArg(self->fn, item);
    if (result != NULL && !PyCoro_CheckExact(result))
        return result;
    PyObject *raised = result == NULL ? Py_True : Py_False;
    PyObject *outcome = result == NULL ? take_error() : result;
    PyObject *future =
        PyObject_CallMethodObjArgs((PyObject *)self, names.settle, outcome, raised, NULL);
    Py_DECREF(outcome);
    *kind = FUTURE;
    return future;
}

static PyObject *
call_in_context(Batch *self, PyObject *item, int *kind)
{
    PyObject *copy = PyContext_Copy(self->context), *outcome = NULL;
    if (copy != NULL && PyContext_Enter(copy) == 0) {
        outcome = call(self, item, kind);
        if (PyContext_Exit(copy) < 0)
            Py_CLEAR(outcome);
    }
    Py_XDECREF(copy);
    return outcome;
}

static PyObject *
batch_run_range(Batch *self, PyObject *args)
{
    long long start, stop, size = atomic_load(&self->size);
    Tally *tally;
    if (!PyArg_ParseTuple(args, "LLO!", &start, &stop, &TallyType, &tally))
        return NULL;
    for (int64_t index = Py_MAX(start, 0); index < Py_MIN(stop, size); index++) {
        struct slot *slot = &self->slots[index];
        if (!claim(slot))
            continue;
        POKE(tally->started, PEEK(tally->started) + 1);
        int kind = RESULT;
        PyObject *outcome = (self->context ? call_in_context : call)(self, slot->item, &kind);
        if (outcome == NULL)
            return NULL;
        if (!self->keep)
            Py_CLEAR(slot->item);
        POKE(tally->completed, PEEK(tally->completed) + (kind == RESULT));
        if (!publish(self, slot, outcome, kind))
            return NULL;
    }
    Py_RETURN_NONE;
}

static PyObject *
batch_drop(Batch *self, PyObject *future)
{
    int64_t dropped = 0, size = atomic_load(&self->size);
    for (int64_t index = PEEK(self->low); index < size; index++) {
        struct slot *slot = &self->slots[index];
        if (!claim(slot))
            continue;
        if (!publish(self, slot, Py_NewRef(future), FUTURE))
            return NULL;
        dropped++;
    }
    return PyLong_FromLongLong(dropped);
}

/* Taking. */

static int
next_state(Batch *self)
{
    int64_t taken = PEEK(self->taken);
    return taken < atomic_load(&self->size) ? atomic_load(&self->slots[taken].state) : UNSTARTED;
}

static PyObject *
take_settled(Batch *self)
{
    int64_t taken = PEEK(self->taken);
    struct slot *slot = &self->slots[taken];
    POKE(self->taken, taken + 1);
    Py_XDECREF(slot->item);
    return slot->outcome;
}

static PyObject *
batch_next(Batch *self)
{
    return next_state(self) & RESULT ? take_settled(self) : NULL;
}

static PyObject *
batch_take(Batch *self, PyObject *Py_UNUSED(ignored))
{
    if (next_state(self) & (RESULT | FUTURE))
        return take_settled(self);
    return PyErr_Format(PyExc_ValueError, "the next item has not settled");
}

static PyObject *
batch_done(Batch *self, PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(next_state(self) & (RESULT | FUTURE));
}

static PyObject *
batch_next_is_future(Batch *self, PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(next_state(self) & FUTURE);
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
    .tp_getset = (PyGetSetDef[]){READ_ONLY(capacity), READ_ONLY(size), READ_ONLY(taken), {0}},
    .tp_methods = (PyMethodDef[]){
        {"extend", METHOD(batch_extend), METH_O, NULL},
        {"first_unstarted", METHOD(batch_first_unstarted), METH_NOARGS, NULL},
        {"run_range", METHOD(batch_run_range), METH_VARARGS, NULL},
        {"drop", METHOD(batch_drop), METH_O, NULL},
        {"done", METHOD(batch_done), METH_NOARGS, NULL},
        {"watch_next", METHOD(batch_watch_next), METH_NOARGS, NULL},
        {"next_is_future", METHOD(batch_next_is_future), METH_NOARGS, NULL},
        {"take", METHOD(batch_take), METH_NOARGS, NULL},
        {0},
    },
};

PyTypeObject TallyType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shardpool._engine._native.Tally",
    .tp_basicsize = sizeof(Tally),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = PyType_GenericNew,
    .tp_getset = (PyGetSetDef[]){
        INT_FIELD(Tally, started),
        INT_FIELD(Tally, completed),
        INT_FIELD(Tally, failed),
        INT_FIELD(Tally, cancelled),
        {0},
    },
};
