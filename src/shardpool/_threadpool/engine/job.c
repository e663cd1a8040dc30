/* JobBase. job.py documents it.
 *
 * One word holds the state and two flags. An unwatched job changes state by compare-and-swap on
 * that word, which fails from the moment that anyone has asked for the lock or a list. */

#include "tally.h"

enum { PENDING, RUNNING, FINISHED, CANCELLED, NOTIFIED, STATE = 7, UNSTARTED = 8, WATCHED = 16 };

typedef struct {
    PyObject_HEAD
    _Atomic int word;
    _Atomic double since;
    PyObject *owner, *scope; /* set before it is queued */
    /* These belong to whoever clears UNSTARTED. They wait in no tuple, and without an empty dict,
     * because each further object in a long queue brings the next collection nearer. */
    PyObject *fn, *args, *kwargs;
    bool lone; /* `args` is the one argument itself, whose tuple has stayed with the submitter */
    PyObject *exception; /* written under the lock, and read once it has finished */
    _Atomic(PyObject *) result, condition, waiters, callbacks; /* each set once */
} Job;

static int
job_init(Job *self, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    Py_ssize_t given = PyTuple_GET_SIZE(args);
    if (self->owner != NULL || (given != 1 && given != 4)) {
        PyErr_SetString(PyExc_TypeError, "a job is made once, with a whole call or none");
        return -1;
    }
    if (given == 4) {
        PyObject *kwargs = PyTuple_GET_ITEM(args, 3);
        if (!expect(PyTuple_GET_ITEM(args, 2), &PyTuple_Type) || !expect(kwargs, &PyDict_Type))
            return -1;
        self->fn = Py_NewRef(PyTuple_GET_ITEM(args, 1));
        PyObject *positional = PyTuple_GET_ITEM(args, 2);
        self->lone = PyTuple_GET_SIZE(positional) == 1 && !PyDict_GET_SIZE(kwargs);
        self->args = Py_NewRef(self->lone ? PyTuple_GET_ITEM(positional, 0) : positional);
        self->kwargs = PyDict_GET_SIZE(kwargs) ? Py_NewRef(kwargs) : NULL;
        POKE(self->word, PEEK(self->word) | UNSTARTED);
    }
    POKE(self->since, now());
    self->owner = Py_NewRef(PyTuple_GET_ITEM(args, 0));
    return 0;
}

static int
job_traverse(Job *self, visitproc visit, void *arg)
{
    PyObject *held[] = {
        self->owner, self->scope, self->fn, self->args, self->kwargs, self->exception,
        PEEK(self->result), PEEK(self->condition), PEEK(self->waiters), PEEK(self->callbacks),
    };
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
    Py_CLEAR(self->scope);
    Py_CLEAR(self->fn);
    Py_CLEAR(self->args);
    Py_CLEAR(self->kwargs);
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

static PyObject *
get_ended(Job *self, void *Py_UNUSED(closure))
{
    int state = atomic_load(&self->word) & STATE;
    return PyBool_FromLong(state == FINISHED || state == NOTIFIED);
}

/* Starting and finishing. */

static PyObject *
job_take_call(Job *self, PyObject *Py_UNUSED(ignored))
{
    if (!(atomic_fetch_and(&self->word, ~UNSTARTED) & UNSTARTED))
        Py_RETURN_NONE;
    PyObject *fn = self->fn, *args = self->args, *kwargs = self->kwargs;
    self->fn = self->args = self->kwargs = NULL;
    return Py_BuildValue(self->lone ? "N(N)N" : "NNN", fn, args, kwargs ? kwargs : PyDict_New());
}

static bool
finish_unwatched(Job *self, PyObject *result, Tally *tally)
{
    int untouched = RUNNING;
    if (result == NULL || PyCoro_CheckExact(result))
        return false;
    POKE(tally->completed, PEEK(tally->completed) + 1);
    set_once(&self->result, Py_NewRef(result));
    return !PEEK(tally->has_scope)
           && atomic_compare_exchange_strong(&self->word, &untouched, FINISHED);
}

static PyObject *
job_run_unwatched(Job *self, PyObject *thread)
{
    if (!expect(thread, &TallyType))
        return NULL;
    int untouched = PENDING | UNSTARTED;
    if (!atomic_compare_exchange_strong(&self->word, &untouched, RUNNING))
        Py_RETURN_FALSE;
    count_start((Tally *)thread, coarse_now(&((Tally *)thread)->clock));
    PyObject *result = NULL;
    if (PyObject_SetAttr(thread, names.function, self->fn) == 0)
        result = self->lone ? PyObject_CallOneArg(self->fn, self->args)
                            : PyObject_Call(self->fn, self->args, self->kwargs);
    PyObject *outcome = result != NULL ? result : take_error();
    Py_CLEAR(self->fn);
    Py_CLEAR(self->args);
    Py_CLEAR(self->kwargs);
    PyObject *settled = Py_None, *raised = result != NULL ? Py_False : Py_True;
    if (!finish_unwatched(self, result, (Tally *)thread)) {
        settled = PyObject_CallMethodObjArgs(thread, names.settle, self, outcome, raised, NULL);
        Py_XDECREF(settled);
    }
    Py_DECREF(outcome);
    return settled == NULL ? NULL : Py_NewRef(Py_True);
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
        {"scope", T_OBJECT, offsetof(Job, scope), 0, NULL},
        {"_exception", T_OBJECT, offsetof(Job, exception), 0, NULL},
        {0},
    },
    .tp_getset = (PyGetSetDef[]){
        FLOAT_FIELD(Job, since),
        {"_state", (getter)get_state, (setter)set_state, NULL, NULL},
        {"_result", (getter)get_result, (setter)set_result, NULL, NULL},
        {"unstarted", (getter)get_unstarted, NULL, NULL, NULL},
        {"ended", (getter)get_ended, NULL, NULL, NULL},
        ON_NEED("_condition", condition),
        ON_NEED("watchers", waiters),
        ON_NEED("_done_callbacks", callbacks),
        {0},
    },
    .tp_methods = (PyMethodDef[]){
        {"take_call", METHOD(job_take_call), METH_NOARGS, NULL},
        {"run_unwatched", METHOD(job_run_unwatched), METH_O, NULL},
        {0},
    },
};
