/* LeaseBase and BlockingLeaseBase: the twins of python/lease.py, which explains custody. */

#include "shard.h"

/* As the owner, put a connection away, or return false if that needs the lock.
 * Steals the reference if it succeeds. */
static inline bool
put(Shard *shard, Connection *connection)
{
    if (shard->ring != NULL && idle_count(shard) >= PEEK(shard->min_idle)) {
        if (!shard->moves_freely)
            return false;
        int64_t slot = ring_reserve(&shard->ring->ring);
        if (slot != NO_SLOT) {
            connection_park(connection);
            ring_publish(&shard->ring->ring, slot, connection);
            atomic_fetch_sub(&shard->in_queue.size, 1);
            return true;
        }
    }
    return cache_push(&shard->cache, connection);
}

static inline bool
claim(Lease *lease)
{
    if (!atomic_exchange(&lease->held, false))
        return false;
    Connection *connection = PEEK(lease->connection);
    if (connection != NULL && PEEK(connection->job) != NULL)
        set_borrower(connection, &connection->job, NULL);
    if (connection != NULL && PEEK(connection->task) != NULL)
        set_borrower(connection, &connection->task, NULL);
    return true;
}

static inline bool
job_is_cancelled(Lease *lease)
{
    if (lease->job == NULL)
        return false;
    PyObject *answer = PyObject_GetAttr(lease->job, names.cancelled);
    if (answer == NULL)
        PyErr_Clear(); /* the slow path asks again */
    Py_XDECREF(answer);
    return answer != Py_False;
}

/* 1 if the connection was put away or handed on, 0 if that needs a transition, -1 on an error. */
static inline int
stow(Lease *lease, double moment)
{
    Shard *shard = lease->shard;
    Connection *connection = PEEK(lease->connection);
    if (connection == NULL)
        return 0;
    connection_check_in(connection, moment);
    if (diverted(shard))
        return hand_off(lease, shard->moves_freely);
    if (!put(shard, connection))
        return 0;
    POKE(lease->connection, NULL);
    /* We publish and then read the flags; a waiter sets a flag and then looks. */
    if (!awaited(shard))
        return 1;
    PyObject *result = PyObject_CallMethodNoArgs((PyObject *)shard, names.settle);
    if (result == NULL) { /* a signal came first: look again, then let it through */
        PyObject *error = take_error();
        Py_XDECREF(PyObject_CallMethodNoArgs((PyObject *)shard, names.settle));
        restore_error(error);
        return -1;
    }
    Py_DECREF(result);
    return 1;
}

PyObject *
make_meta(Lease *lease, PyObject *time_left, double moment)
{
    Connection *connection = PEEK(lease->connection);
    if (connection == NULL)
        return pool_error("this lease has no connection");
    PyObject *items[] = {
        PyFloat_FromDouble(moment - PEEK(connection->born)),
        PyFloat_FromDouble(moment - PEEK(connection->idle_since)),
        PyLong_FromLongLong(PEEK(connection->uses)),
        PyLong_FromLongLong(PEEK(connection->generation)),
        Py_NewRef(time_left),
    };
    const Py_ssize_t count = sizeof items / sizeof *items;
    PyTypeObject *type = lease->shard->meta_type;
    PyObject *meta = PyErr_Occurred() ? NULL : type->tp_alloc(type, count);
    for (Py_ssize_t i = 0; i < count; i++) {
        if (meta != NULL)
            PyTuple_SET_ITEM(meta, i, items[i]);
        else
            Py_XDECREF(items[i]);
    }
#if PY_VERSION_HEX >= 0x030E0000
    if (meta != NULL)
        ((PyTupleObject *)meta)->ob_hash = -1; /* not yet computed */
#endif
    return meta;
}

static PyObject *
slow_return(Lease *lease, PyObject *method, bool commit, PyObject *error)
{
    return PyObject_CallMethodObjArgs(
        (PyObject *)lease, method, commit ? Py_True : Py_False, error, NULL);
}

/* Steals `trouble`, which may be NULL. */
static PyObject *
resume_return(Lease *lease, PyObject *method, PyObject *trouble)
{
    PyObject *result =
        PyObject_CallMethodOneArg((PyObject *)lease, method, trouble != NULL ? trouble : Py_None);
    Py_XDECREF(trouble);
    return result;
}

/* 1 if the connection's FastPath says that it needs no hook, 0 if not, -1 if asking raised. */
static inline int
needs_no_hook(Connection *connection, PyObject *conn)
{
    if (connection == NULL || connection->is_clean == NULL || connection->is_clean == Py_None)
        return 0;
    PyObject *answer = PyObject_CallOneArg(connection->is_clean, conn);
    int clean = answer != NULL ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    return clean;
}

/* Give the connection a fresh object in place of `conn`. It is borrowed, or NULL on an error. */
static inline PyObject *
renew(Lease *lease, PyObject *conn)
{
    static PyMemberDef member = {"conn", T_OBJECT_EX, offsetof(Connection, conn), 0, NULL};
    Connection *connection = PEEK(lease->connection);
    if (lease->shard->renew == NULL || connection == NULL)
        return conn;
    PyObject *fresh = PyObject_CallOneArg(lease->shard->renew, conn);
    if (fresh == NULL) {
        atomic_fetch_add(&lease->_ops, 1); /* so that it is closed */
        return NULL;
    }
    PyMember_SetOne((char *)connection, &member, fresh); /* safe beside a reader of the member */
    Py_DECREF(fresh);
    return fresh;
}

static inline PyObject *
return_clean(Lease *lease, bool commit)
{
    Shard *shard = lease->shard;
    PyObject *conn = PEEK(lease->conn), *trouble;
    if (PEEK(lease->_ops) || !at_home(shard) || job_is_cancelled(lease))
        return slow_return(lease, names.leave, commit, Py_None);
    if ((conn = renew(lease, conn)) == NULL)
        return resume_return(lease, names.after_commit, take_error());
    int clean = shard->commit || shard->reset ? needs_no_hook(PEEK(lease->connection), conn) : 1;
    if (clean < 0) /* as if the first hook had raised, so that no lost commit goes unseen */
        return resume_return(lease, commit ? names.after_commit : names.after_reset, take_error());
    if (!clean && commit && shard->commit
        && (trouble = call_hook(shard, shard->commit, conn, NULL)))
        return resume_return(lease, names.after_commit, trouble);
    Connection *connection = PEEK(lease->connection);
    double moment = shard->coarse ? coarse_now(&shard->clock) : now();
    if (connection == NULL || !usable(flags_of(shard), connection, moment))
        return slow_return(lease, names.return_, false, Py_None);
    trouble = !clean && shard->reset ? call_hook(shard, shard->reset, conn, NULL) : NULL;
    int stowed = trouble == NULL ? stow(lease, moment) : 0;
    if (stowed == 0)
        return resume_return(lease, names.after_reset, trouble);
    return stowed < 0 ? NULL : Py_NewRef(Py_None);
}

PyObject *
lease_end(Lease *self, PyObject *error)
{
    if (!claim(self))
        Py_RETURN_NONE;
    if (error != Py_None)
        return slow_return(self, names.leave, false, error);
    return return_clean(self, true);
}

static PyObject *
lease_release(Lease *self, PyObject *Py_UNUSED(ignored))
{
    return claim(self) ? return_clean(self, false) : Py_NewRef(Py_None);
}

static PyObject *
lease_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    Shard *shard;
    if (!PyArg_ParseTuple(args, "O!", &ShardType, &shard) || !shard_ready(shard))
        return NULL;
    return (PyObject *)new_lease(type, shard);
}

static int
lease_traverse(Lease *self, visitproc visit, void *arg)
{
    Connection *connection = PEEK(self->connection);
    PyObject *conn = PEEK(self->conn);
    Py_VISIT(self->shard);
    Py_VISIT(connection);
    Py_VISIT(conn);
    Py_VISIT(self->job);
    return 0;
}

static void
lease_finalize(Lease *self)
{
    if (PEEK(self->connection) == NULL)
        return;
    PyObject *error = take_error();
    PyObject *result = PyObject_CallMethodNoArgs((PyObject *)self, names.collected);
    if (result == NULL)
        PyErr_WriteUnraisable((PyObject *)self);
    Py_XDECREF(result);
    restore_error(error);
}

/* Only Python subclasses hold connections, and their deallocator has called the finalizer. */
static void
lease_dealloc(Lease *self)
{
    Connection *connection = PEEK(self->connection);
    PyObject *conn = PEEK(self->conn);
    PyObject_GC_UnTrack(self);
    if (self->weakrefs != NULL)
        PyObject_ClearWeakRefs((PyObject *)self);
    Py_XDECREF(connection);
    Py_XDECREF(conn);
    Py_XDECREF(self->job);
    Py_XDECREF(self->shard);
    Py_TYPE(self)->tp_free(self);
}

PyObject *
lease_conn(Lease *self, void *Py_UNUSED(closure))
{
    if (!atomic_load(&self->held))
        return pool_error("this lease has ended: acquire another");
    if (inherited(self->shard))
        return pool_error("this lease was taken before a fork, by the parent: acquire another");
    PyObject *conn = PEEK(self->conn);
    return Py_NewRef(conn);
}

static PyObject *
lease_enter(Lease *self, PyObject *Py_UNUSED(ignored))
{
    PyObject *conn = lease_conn(self, NULL);
    if (conn == NULL || !atomic_exchange(&self->entered, true))
        return conn;
    Py_DECREF(conn);
    return pool_error("this lease is already in a `with` block: acquire another");
}

static PyObject *
lease_get_connection(Lease *self, void *Py_UNUSED(closure))
{
    Connection *connection = atomic_load(&self->connection);
    return Py_NewRef(connection != NULL ? (PyObject *)connection : Py_None);
}

static int
lease_set_connection(Lease *self, PyObject *value, void *Py_UNUSED(closure))
{
    if (value == NULL)
        return refuse_delete();
    if (value != Py_None && !expect(value, &ConnectionType))
        return -1;
    Connection *old = atomic_exchange(&self->connection, (Connection *)unless_none(value));
    Py_XDECREF(old);
    return 0;
}

static PyObject *
lease_hand_out(Lease *self, PyObject *Py_UNUSED(ignored))
{
    int handed = hand_out(self, now());
    return handed < 0 ? NULL : PyBool_FromLong(handed);
}

static PyObject *
lease_hand_off_detached(Lease *self, PyObject *Py_UNUSED(ignored))
{
    int handed = PEEK(self->connection) != NULL ? hand_off(self, true) : 0;
    return handed < 0 ? NULL : PyBool_FromLong(handed);
}

static PyObject *
lease_claim(Lease *self, PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(claim(self));
}

static PyObject *
lease_count_op(Lease *self, PyObject *argument)
{
    long change = PyLong_AsLong(argument);
    if (change == -1 && PyErr_Occurred())
        return NULL;
    atomic_fetch_add(&self->_ops, change);
    Py_RETURN_NONE;
}

static PyObject *
lease_meta(Lease *self, PyObject *time_left)
{
    return make_meta(self, time_left, now());
}

PyTypeObject LeaseType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shardpool._engine._native.LeaseBase",
    .tp_basicsize = sizeof(Lease),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_weaklistoffset = offsetof(Lease, weakrefs),
    .tp_new = lease_new,
    .tp_traverse = (traverseproc)lease_traverse,
    .tp_finalize = (destructor)lease_finalize,
    .tp_dealloc = (destructor)lease_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"_hand_out", METHOD(lease_hand_out), METH_NOARGS, NULL},
        {"_enter", METHOD(lease_enter), METH_NOARGS, NULL},
        {"_hand_off_detached", METHOD(lease_hand_off_detached), METH_NOARGS, NULL},
        {"_claim", METHOD(lease_claim), METH_NOARGS, NULL},
        {"_count_op", METHOD(lease_count_op), METH_O, NULL},
        {"_meta", METHOD(lease_meta), METH_O, NULL},
        {"_end", METHOD(lease_end), METH_O, NULL},
        {"_release", METHOD(lease_release), METH_NOARGS, NULL},
        {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
        {0},
    },
    .tp_members = (PyMemberDef[]){
        {"_shard", T_OBJECT_EX, offsetof(Lease, shard), READONLY, NULL},
        {"_job", T_OBJECT, offsetof(Lease, job), 0, NULL},
        {0},
    },
    .tp_getset = (PyGetSetDef[]){
        {"conn", (getter)lease_conn, NULL,
         "The driver's own connection. Raises `PoolError` once the lease has ended.", NULL},
        {"_connection", (getter)lease_get_connection, (setter)lease_set_connection, NULL, NULL},
        INT_FIELD(Lease, _ops),
        {0},
    },
};

/* BlockingLeaseBase */

static PyObject *
lease_exit(Lease *self, PyObject *const *args, Py_ssize_t count)
{
    if (count != 3)
        return PyErr_Format(PyExc_TypeError, "__exit__() takes 3 arguments");
    return lease_end(self, what_left(args));
}

PyTypeObject BlockingLeaseType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shardpool._engine._native.BlockingLeaseBase",
    .tp_base = &LeaseType,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_methods = (PyMethodDef[]){
        {"__enter__", METHOD(lease_enter), METH_NOARGS, NULL},
        {"__exit__", METHOD(lease_exit), METH_FASTCALL, NULL},
        {"release", METHOD(lease_release), METH_NOARGS,
         "release($self, /)\n--\n\n"
         "Give the connection back without committing. A second call does nothing."},
        {0},
    },
};
