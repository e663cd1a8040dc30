/* Ring: ring.h as a Python type, which owns a reference to each item in it. */

#include "engine.h"

static PyObject *
ring_type_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    int capacity;
    if (!PyArg_ParseTuple(args, "i", &capacity))
        return NULL;
    if (capacity < 1)
        return PyErr_Format(PyExc_ValueError, "capacity must be at least 1");
    Ring *self = (Ring *)type->tp_alloc(type, 0);
    if (self == NULL)
        return NULL;
    self->lent = calloc((size_t)capacity, sizeof *self->lent);
    if (self->lent == NULL || !ring_init(&self->ring, capacity)) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    return (PyObject *)self;
}

static int
ring_type_traverse(Ring *self, visitproc visit, void *arg)
{
    for (int64_t slot = 0; slot < self->ring.capacity; slot++) {
        PyObject *item = PEEK(self->ring.slots[slot]);
        Py_VISIT(item);
    }
    return 0;
}

static void
ring_type_dealloc(Ring *self)
{
    PyObject_GC_UnTrack(self);
    for (int64_t slot = 0; slot < self->ring.capacity; slot++) {
        PyObject *item = PEEK(self->ring.slots[slot]);
        Py_XDECREF(item);
    }
    ring_destroy(&self->ring);
    free((void *)self->lent);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *
ring_type_reserve(Ring *self, PyObject *Py_UNUSED(ignored))
{
    int64_t slot = ring_reserve(&self->ring);
    if (slot == NO_SLOT)
        Py_RETURN_NONE;
    atomic_store(&self->lent[slot], true);
    return PyLong_FromLongLong(slot);
}

static bool
take_back_slot(Ring *self, long long slot)
{
    if (slot >= 0 && slot < self->ring.capacity && atomic_exchange(&self->lent[slot], false))
        return true;
    PyErr_SetString(PyExc_ValueError, "that slot is not reserved");
    return false;
}

static PyObject *
ring_type_publish(Ring *self, PyObject *args)
{
    long long slot;
    PyObject *item;
    if (!PyArg_ParseTuple(args, "LO", &slot, &item) || !take_back_slot(self, slot))
        return NULL;
    ring_publish(&self->ring, slot, Py_NewRef(item));
    Py_RETURN_NONE;
}

static PyObject *
ring_type_cancel(Ring *self, PyObject *args)
{
    long long slot;
    if (!PyArg_ParseTuple(args, "L", &slot) || !take_back_slot(self, slot))
        return NULL;
    ring_cancel(&self->ring, slot);
    Py_RETURN_NONE;
}

static PyObject *
ring_type_pop(Ring *self, PyObject *Py_UNUSED(ignored))
{
    PyObject *item = ring_pop(&self->ring);
    return item != NULL ? item : Py_NewRef(Py_None);
}

static PyObject *
ring_type_count(Ring *self, PyObject *Py_UNUSED(ignored))
{
    return PyLong_FromLongLong(ring_count(&self->ring));
}

PyTypeObject RingType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shardpool._engine._native.Ring",
    .tp_basicsize = sizeof(Ring),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = ring_type_new,
    .tp_traverse = (traverseproc)ring_type_traverse,
    .tp_dealloc = (destructor)ring_type_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"reserve", METHOD(ring_type_reserve), METH_NOARGS, NULL},
        {"publish", METHOD(ring_type_publish), METH_VARARGS, NULL},
        {"cancel", METHOD(ring_type_cancel), METH_VARARGS, NULL},
        {"pop", METHOD(ring_type_pop), METH_NOARGS, NULL},
        {"count", METHOD(ring_type_count), METH_NOARGS, NULL},
        {0},
    },
};
