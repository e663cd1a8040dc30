/* JobBase. python/job.py documents it.
 *
 * One word holds the state and two flags. An unwatched job changes state by compare-and-swap on
 * that word, which fails from the moment that anyone has asked for the lock or a list. */

#include "engine.h"

enum { PENDING, RUNNING, FINISHED, STATE = 7, UNSTARTED = 8, WATCHED = 16 };

typedef struct {
    PyObject_HEAD
    _Atomic int word;
    _Atomic int64_t ticket;
    PyObject *owner;     /* set once */
    PyObject *call;      /* belongs to whoever clears UNSTARTED */
    PyObject *exception; /* written under the lock, and read once it has finished */
    _Atomic(PyObject *) result, condition, waiters, callbacks; /* each set once */
} Job;

static int
job_init(Job *self, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    PyObject *owner, *call = Py_None;
    if (!PyArg_UnpackTuple(args, "JobBase", 1, 2, &owner, &call))
        return -1;
    if (self->owner != NULL) {
        PyErr_SetString(PyExc_ValueError, "a job is made once");
        return -1;
    }
    self->owner = Py_NewRef(owner);
    if ((self->call = unless_none(call)) != NULL)
        POKE(self->word, PEEK(self->word) | UNSTARTED);
    return 0;
}

static int
job_traverse(Job *self, visitproc visit, void *arg)
{
    PyObject *held[] = {self->owner,        self->call,            self->exception,
                        PEEK(self->result), PEEK(self->condition), PEEK(self->waiters),
                        PEEK(self->callbacks)};
    for (size_t index = 0; index < Py_ARRAY_LENGTH(held); index++)
        Py_VISIT(held[index]);
    return 0;
}

static void
clear_field(_Atomic(PyObject *) *field)
{
    PyObject *value = PEEK(*field);
    POKE(*field, NULL);
    Py_XDECREF(value);
}

static int
job_clear(Job *self)
{
    POKE(self->word, PEEK(self->word) & ~UNSTARTED);
    Py_CLEAR(self->owner);
    Py_CLEAR(self->call);
    Py_CLEAR(self->exception);
    clear_field(&self->result);
    clear_field(&self->condition);
    clear_field(&self->waiters);
    clear_field(&self->callbacks);
    return 0;
}

static void
job_dealloc(Job *self)
{
    PyObject_GC_UnTrack(self);
    job_clear(self);
    Py_TYPE(self)->tp_free(self);
}

/* Steals `value`, and keeps it unless the field is set already. */
static void
set_once(_Atomic(PyObject *) *field, PyObject *value)
{
    PyObject *unset = NULL;
    if (!atomic_compare_exchange_strong(field, &unset, value))
        Py_DECREF(value);
}

/* Fields. */

static PyObject *
get_made_on_need(Job *self, void *offset)
{
    _Atomic(PyObject *) *field = (_Atomic(PyObject *) *)((char *)self + (size_t)offset);
    if (atomic_load(field) == NULL) {
        atomic_fetch_or(&self->word, WATCHED);
        PyObject *made = field == &self->condition
                             ? PyObject_CallMethodNoArgs((PyObject *)Py_TYPE(self), names.new_lock)
                             : PyList_New(0);
        if (made == NULL)
            return NULL;
        set_once(field, made);
    }
    return Py_NewRef(atomic_load(field));
}

static PyObject *
get_state(Job *self, void *Py_UNUSED(closure))
{
    return Py_NewRef(names.states[atomic_load(&self->word) & STATE]);
}

static int
set_state(Job *self, PyObject *value, void *Py_UNUSED(closure))
{
    if (value == NULL)
        return refuse_delete();
    if (!expect(value, &PyUnicode_Type))
        return -1;
    for (int state = 0; state < (int)Py_ARRAY_LENGTH(names.states); state++) {
        if (PyUnicode_Compare(value, names.states[state]) == 0) {
            int word = PEEK(self->word);
            while (!atomic_compare_exchange_weak(&self->word, &word, (word & ~STATE) | state)) {}
            return 0;
        }
    }
    PyErr_Format(PyExc_ValueError, "%R is not a state of a future", value);
    return -1;
}

static PyObject *
get_result(Job *self, void *Py_UNUSED(closure))
{
    PyObject *result = atomic_load(&self->result);
    return Py_NewRef(result != NULL ? result : Py_None);
}

static int
set_result(Job *self, PyObject *value, void *Py_UNUSED(closure))
{
    if (value == NULL)
        return refuse_delete();
    set_once(&self->result, Py_NewRef(value));
    return 0;
}

static PyObject *
get_unstarted(Job *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(atomic_load(&self->word) & UNSTARTED);
}

/* Starting and finishing. */

static PyObject *
give_call(Job *self)
{
    PyObject *call = self->call;
    self->call = NULL;
    return call;
}

static PyObject *
job_take_call(Job *self, PyObject *Py_UNUSED(ignored))
{
    if (atomic_fetch_and(&self->word, ~UNSTARTED) & UNSTARTED)
        return give_call(self);
    Py_RETURN_NONE;
}

static PyObject *
job_start_unwatched(Job *self, PyObject *Py_UNUSED(ignored))
{
    int untouched = PENDING | UNSTARTED;
    if (atomic_compare_exchange_strong(&self->word, &untouched, RUNNING))
        return give_call(self);
    Py_RETURN_NONE;
}

static PyObject *
job_finish_unwatched(Job *self, PyObject *result)
{
    int untouched = RUNNING;
    if (PEEK(self->word) != untouched)
        Py_RETURN_FALSE;
    set_once(&self->result, Py_NewRef(result));
    return PyBool_FromLong(atomic_compare_exchange_strong(&self->word, &untouched, FINISHED));
}

#define ON_NEED(name, field) \
    {name, (getter)get_made_on_need, NULL, NULL, (void *)offsetof(Job, field)}

PyTypeObject JobType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shardpool._engine._native.JobBase",
    .tp_basicsize = sizeof(Job),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)job_init,
    .tp_traverse = (traverseproc)job_traverse,
    .tp_clear = (inquiry)job_clear,
    .tp_dealloc = (destructor)job_dealloc,
    .tp_members = (PyMemberDef[]){
        {"_owner", T_OBJECT_EX, offsetof(Job, owner), READONLY, NULL},
        {"_exception", T_OBJECT, offsetof(Job, exception), 0, NULL},
        {0},
    },
    .tp_getset = (PyGetSetDef[]){
        INT_FIELD(Job, ticket),
        {"_state", (getter)get_state, (setter)set_state, NULL, NULL},
        {"_result", (getter)get_result, (setter)set_result, NULL, NULL},
        {"unstarted", (getter)get_unstarted, NULL, NULL, NULL},
        ON_NEED("_condition", condition),
        ON_NEED("_waiters", waiters),
        ON_NEED("_done_callbacks", callbacks),
        {0},
    },
    .tp_methods = (PyMethodDef[]){
        {"take_call", METHOD(job_take_call), METH_NOARGS, NULL},
        {"start_unwatched", METHOD(job_start_unwatched), METH_NOARGS, NULL},
        {"finish_unwatched", METHOD(job_finish_unwatched), METH_O, NULL},
        {0},
    },
};
