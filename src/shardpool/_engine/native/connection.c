/* ConnectionBase and SharedFlags: the twins of python/connection.py. */

#include "engine.h"

static int
connection_traverse(Connection *self, visitproc visit, void *arg)
{
    PyObject *task = PEEK(self->task), *job = PEEK(self->job);
    Py_VISIT(task);
    Py_VISIT(job);
    Py_VISIT(self->conn);
    Py_VISIT(self->is_clean);
    return 0;
}

static void
connection_dealloc(Connection *self)
{
    PyObject_GC_UnTrack(self);
    set_borrower(self, &self->task, NULL);
    set_borrower(self, &self->job, NULL);
    Py_XDECREF(self->conn);
    Py_XDECREF(self->is_clean);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *
check_in(Connection *self, PyObject *argument)
{
    double moment = PyFloat_AsDouble(argument);
    if (moment == -1.0 && PyErr_Occurred())
        return NULL;
    connection_check_in(self, moment);
    Py_RETURN_NONE;
}

static PyObject *
park(Connection *self, PyObject *Py_UNUSED(ignored))
{
    connection_park(self);
    Py_RETURN_NONE;
}

static PyObject *
move_to(Connection *self, PyObject *argument)
{
    int64_t home = PyLong_AsLongLong(argument);
    if (home == -1 && PyErr_Occurred())
        return NULL;
    connection_move_to(self, home);
    Py_RETURN_NONE;
}

static PyObject *
get_task_or_job(Connection *self, void *offset)
{
    guard_borrower(self);
    PyObject *value = PEEK(*(_Atomic(PyObject *) *)((char *)self + (size_t)offset));
    value = Py_NewRef(value != NULL ? value : Py_None);
    unguard_borrower(self);
    return value;
}

static int
set_task_or_job(Connection *self, PyObject *value, void *offset)
{
    if (value == NULL)
        return refuse_delete();
    set_borrower(self, (_Atomic(PyObject *) *)((char *)self + (size_t)offset), unless_none(value));
    return 0;
}

#define BORROWER_FIELD(name)                                        \
    {#name, (getter)get_task_or_job, (setter)set_task_or_job, NULL, \
     (void *)offsetof(Connection, name)}

PyTypeObject ConnectionType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shardpool._engine._native.ConnectionBase",
    .tp_basicsize = sizeof(Connection),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = PyType_GenericNew,
    .tp_traverse = (traverseproc)connection_traverse,
    .tp_dealloc = (destructor)connection_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"check_in", METHOD(check_in), METH_O, NULL},
        {"park", METHOD(park), METH_NOARGS, NULL},
        {"move_to", METHOD(move_to), METH_O, NULL},
        {0},
    },
    .tp_members = (PyMemberDef[]){
        {"conn", T_OBJECT_EX, offsetof(Connection, conn), 0, NULL},
        {"is_clean", T_OBJECT_EX, offsetof(Connection, is_clean), 0, NULL},
        {0},
    },
    .tp_getset = (PyGetSetDef[]){
        FLOAT_FIELD(Connection, born),
        FLOAT_FIELD(Connection, expires),
        FLOAT_FIELD(Connection, idle_since),
        FLOAT_FIELD(Connection, leased_at),
        FLOAT_FIELD(Connection, ping_after),
        BORROWER_FIELD(task),
        BORROWER_FIELD(job),
        INT_FIELD(Connection, descriptor),
        INT_FIELD(Connection, state),
        INT_FIELD(Connection, uses),
        INT_FIELD(Connection, generation),
        INT_FIELD(Connection, home),
        INT_FIELD(Connection, opener),
        {0},
    },
};

static PyObject *
flags_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(kwargs))
{
    Flags *self = (Flags *)type->tp_alloc(type, 0);
    if (self != NULL) {
        POKE(self->idle_timeout, INFINITY);
        POKE(self->max_uses, INFINITY);
    }
    return (PyObject *)self;
}

static PyObject *
flags_usable(Flags *self, PyObject *const *args, Py_ssize_t count)
{
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "usable() takes a connection and a moment");
    double moment = PyFloat_AsDouble(args[1]);
    if (PyErr_Occurred() || !expect(args[0], &ConnectionType))
        return NULL;
    return PyBool_FromLong(usable(self, (Connection *)args[0], moment));
}

PyTypeObject FlagsType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shardpool._engine._native.SharedFlags",
    .tp_basicsize = sizeof(Flags),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = flags_new,
    .tp_methods = (PyMethodDef[]){{"usable", METHOD(flags_usable), METH_FASTCALL, NULL}, {0}},
    .tp_getset = (PyGetSetDef[]){
        INT_FIELD(Flags, busy),
        INT_FIELD(Flags, generation),
        FLOAT_FIELD(Flags, idle_timeout),
        FLOAT_FIELD(Flags, max_uses),
        {0},
    },
};
