/* AcquiringBase: the twin of python/awaiting.py. Its coroutines are the two small types below. */

#include "shard.h"

/* Done: an await that is already over. Immutable. */

typedef struct {
    PyObject_HEAD
    PyObject *value;
} Done;

static PyObject *
done_next(Done *self)
{
    if (self->value == Py_None)
        return NULL;
    /* Made by a call, as raising with a tuple or an exception for a value would misread it. */
    PyObject *stop = PyObject_CallOneArg(PyExc_StopIteration, self->value);
    restore_error(stop);
    return NULL;
}

static void
done_dealloc(Done *self)
{
    Py_DECREF(self->value);
    PyObject_Free(self);
}

PyTypeObject DoneType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shardpool._engine._native.Done",
    .tp_basicsize = sizeof(Done),
    .tp_dealloc = (destructor)done_dealloc,
    .tp_iter = PyObject_SelfIter,
    .tp_iternext = (iternextfunc)done_next,
};

/* These two give what `__await__` must. Each steals its argument, and passes NULL on. */

static PyObject *
await_done(PyObject *value)
{
    Done *done = value != NULL ? PyObject_New(Done, &DoneType) : NULL;
    if (done == NULL)
        Py_XDECREF(value);
    else
        done->value = value;
    return (PyObject *)done;
}

static PyObject *
await_slow_path(PyObject *coroutine)
{
    PyObject *steps = coroutine != NULL ? PyObject_CallMethodNoArgs(coroutine, names.await) : NULL;
    Py_XDECREF(coroutine);
    return steps;
}

/* Call: does nothing until it is awaited, so that hooks start in the task that will resume them.
 * Run as a coroutine of its own, by a task, it passes every call on to a real one. */

typedef PyObject *(*call_body)(PyObject *target, PyObject *argument);

typedef struct {
    PyObject_HEAD
    call_body body;
    PyObject *target, *argument;
    _Atomic(PyObject *) coroutine; /* set at most once; nothing else ever changes */
} Call;

static PyObject *new_call(call_body body, PyObject *target, PyObject *argument);

static PyObject *
call_await(Call *self)
{
    return self->body(self->target, self->argument);
}

static PyObject *
pass_on(Call *self, const char *method, PyObject *args)
{
    if (atomic_load(&self->coroutine) == NULL) {
        PyObject *twin = new_call(self->body, self->target, self->argument), *none = NULL;
        PyObject *wait_for = twin ? import_from("asyncio", "wait_for") : NULL, *made = NULL;
        if (wait_for != NULL)
            made = PyObject_CallFunctionObjArgs(wait_for, twin, Py_None, NULL);
        Py_XDECREF(wait_for);
        Py_XDECREF(twin);
        if (made == NULL)
            return NULL;
        if (!atomic_compare_exchange_strong(&self->coroutine, &none, made))
            Py_DECREF(made);
    }
    return PyObject_CallMethod(atomic_load(&self->coroutine), method, "O", args);
}

#define PASSED_ON(method)                                      \
    static PyObject *call_##method(Call *self, PyObject *args) \
    {                                                          \
        return pass_on(self, #method, args);                   \
    }
PASSED_ON(send)
PASSED_ON(throw)
PASSED_ON(close)

static void
call_dealloc(Call *self)
{
    PyObject *coroutine = PEEK(self->coroutine);
    Py_XDECREF(coroutine);
    Py_DECREF(self->target);
    Py_DECREF(self->argument);
    PyObject_Free(self);
}

PyTypeObject CallType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shardpool._engine._native.Call",
    .tp_basicsize = sizeof(Call),
    .tp_dealloc = (destructor)call_dealloc,
    .tp_as_async = &(PyAsyncMethods){.am_await = (unaryfunc)call_await},
    .tp_methods = (PyMethodDef[]){
        {"send", METHOD(call_send), METH_VARARGS, NULL},
        {"throw", METHOD(call_throw), METH_VARARGS, NULL},
        {"close", METHOD(call_close), METH_VARARGS, NULL},
        {0},
    },
};

static PyObject *
new_call(call_body body, PyObject *target, PyObject *argument)
{
    Call *call = PyObject_New(Call, &CallType);
    if (call != NULL) {
        atomic_init(&call->coroutine, NULL);
        call->body = body;
        call->target = Py_NewRef(target);
        call->argument = Py_NewRef(argument);
    }
    return (PyObject *)call;
}

/* AcquiringBase */

typedef struct {
    PyObject_HEAD
    Pool *pool;        /* never NULL, never changed, like `timeout` */
    PyObject *timeout;
    _Atomic bool started;   /* setting it, by exchange, is the claim on the one checkout */
    _Atomic(Lease *) lease; /* between the two ends of the block; moved only by exchange */
} Acquiring;

static PyObject *
acquiring_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    if (PyTuple_GET_SIZE(args) != 2)
        return PyErr_Format(PyExc_TypeError, "expected a pool and a timeout");
    if (!expect(PyTuple_GET_ITEM(args, 0), &PoolType))
        return NULL;
    Acquiring *self = (Acquiring *)type->tp_alloc(type, 0);
    if (self != NULL) {
        self->pool = (Pool *)Py_NewRef(PyTuple_GET_ITEM(args, 0));
        self->timeout = Py_NewRef(PyTuple_GET_ITEM(args, 1));
    }
    return (PyObject *)self;
}

static int
acquiring_traverse(Acquiring *self, visitproc visit, void *arg)
{
    Lease *lease = PEEK(self->lease);
    Py_VISIT(self->pool);
    Py_VISIT(self->timeout);
    Py_VISIT(lease);
    return 0;
}

static void
acquiring_dealloc(Acquiring *self)
{
    Lease *lease = PEEK(self->lease);
    PyObject_GC_UnTrack(self);
    Py_XDECREF(lease);
    Py_XDECREF(self->timeout);
    Py_XDECREF(self->pool);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *
acquiring_start(Acquiring *self, PyObject *Py_UNUSED(ignored))
{
    if (atomic_exchange(&self->started, true))
        return pool_error("this acquire() has been used: call it once for each use");
    return checkout(self->pool, running_loop(self->pool->get_running_loop), self->timeout);
}

static PyObject *
acquiring_hold(Acquiring *self, PyObject *lease)
{
    if (!expect(lease, &LeaseType))
        return NULL;
    Lease *earlier = atomic_exchange(&self->lease, (Lease *)Py_NewRef(lease));
    Py_XDECREF(earlier);
    return lease_conn((Lease *)lease, NULL);
}

static PyObject *
enter_when_awaited(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    PyObject *started = acquiring_start((Acquiring *)self, NULL);
    if (started == NULL)
        return NULL;
    PyObject *steps = PyCoro_CheckExact(started)
                          ? await_slow_path(PyObject_CallMethodOneArg(self, names.enter, started))
                          : await_done(acquiring_hold((Acquiring *)self, started));
    Py_DECREF(started);
    return steps;
}

static PyObject *
exit_when_awaited(PyObject *lease, PyObject *error)
{
    PyObject *rest = lease_end((Lease *)lease, error);
    return rest == Py_None ? await_done(rest) : await_slow_path(rest);
}

static PyObject *
acquiring_aenter(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    return new_call(enter_when_awaited, self, Py_None);
}

static PyObject *
acquiring_aexit(Acquiring *self, PyObject *const *args, Py_ssize_t count)
{
    if (count != 3)
        return PyErr_Format(PyExc_TypeError, "__aexit__() takes 3 arguments");
    Lease *lease = atomic_exchange(&self->lease, NULL);
    if (lease == NULL)
        return PyErr_Format(PyExc_AttributeError, "this block has not been entered");
    PyObject *call = new_call(exit_when_awaited, (PyObject *)lease, what_left(args));
    Py_DECREF(lease);
    return call;
}

PyTypeObject AcquiringType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shardpool._engine._native.AcquiringBase",
    .tp_basicsize = sizeof(Acquiring),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = acquiring_new,
    .tp_traverse = (traverseproc)acquiring_traverse,
    .tp_dealloc = (destructor)acquiring_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"__aenter__", METHOD(acquiring_aenter), METH_NOARGS, NULL},
        {"__aexit__", METHOD(acquiring_aexit), METH_FASTCALL, NULL},
        {"_start", METHOD(acquiring_start), METH_NOARGS, NULL},
        {"_hold", METHOD(acquiring_hold), METH_O, NULL},
        {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
        {0},
    },
};
