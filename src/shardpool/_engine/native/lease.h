/* LeaseBase and BlockingLeaseBase: the twins of python/lease.py, which explains custody. */

typedef struct {
    PyObject_HEAD
    Shard *shard;           /* never NULL, never changed */
    _Atomic(Entry *) entry; /* written by the custodian, or for it under the pool's lock */
    /* Set once, and kept until the lease dies, so that reading it can race with any release. */
    _Atomic(PyObject *) conn;
    _Atomic bool held; /* clearing it, by exchange, is the claim */
    _Atomic int64_t _ops;
    PyObject *weakrefs;
} Lease;

static inline Lease *
new_lease(PyTypeObject *type, Shard *shard)
{
    Lease *lease = (Lease *)type->tp_alloc(type, 0);
    if (lease != NULL)
        lease->shard = (Shard *)Py_NewRef(shard);
    return lease;
}

static PyObject *
lend(Shard *shard)
{
    if (diverted(shard))
        Py_RETURN_NONE;
    /* Allocated first, so that no failure can come while we have a connection in hand. */
    Lease *lease = new_lease(shard->lease_type, shard);
    if (lease == NULL)
        return NULL;
    Entry *entry = take(shard);
    if (entry == NULL) {
        Py_DECREF(lease);
        Py_RETURN_NONE;
    }
    POKE(lease->entry, entry);
    return (PyObject *)lease;
}

static inline bool
hand_out(Lease *lease, double moment)
{
    Shard *shard = lease->shard;
    Entry *entry = PEEK(lease->entry);
    if (entry == NULL || PEEK(lease->conn) != NULL || !usable(gate_of(shard), entry, moment))
        return false;
    POKE(entry->uses, PEEK(entry->uses) + 1);
    POKE(entry->idle_since, INFINITY);
    POKE(shard->acquires, PEEK(shard->acquires) + 1);
    POKE(lease->conn, Py_NewRef(entry_conn(entry)));
    atomic_store_explicit(&lease->held, true, memory_order_release);
    return true;
}

static inline bool
claim(Lease *lease)
{
    return atomic_exchange(&lease->held, false);
}

/* 1 if the connection was put away, 0 if that needs the lock, -1 on an error. */
static inline int
stow(Lease *lease, double moment)
{
    Shard *shard = lease->shard;
    Entry *entry = PEEK(lease->entry);
    if (entry == NULL || !put(shard, entry, moment))
        return 0;
    POKE(lease->entry, NULL);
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

static PyObject *
make_meta(Lease *lease, PyObject *time_left, double moment)
{
    Entry *entry = PEEK(lease->entry);
    if (entry == NULL)
        return PyErr_Format(PoolError, "this lease has no connection");
    PyObject *args = Py_BuildValue(
        "((ddLLO))", moment - PEEK(entry->born), moment - PEEK(entry->idle_since),
        (long long)PEEK(entry->uses), (long long)PEEK(entry->generation), time_left);
    if (args == NULL)
        return NULL;
    PyObject *meta = PyTuple_Type.tp_new(lease->shard->meta_type, args, NULL);
    Py_DECREF(args);
    return meta;
}

static PyObject *
lease_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    Shard *shard;
    if (!PyArg_ParseTuple(args, "O!", &ShardType, &shard) || !ready(shard))
        return NULL;
    return (PyObject *)new_lease(type, shard);
}

static int
lease_traverse(Lease *self, visitproc visit, void *arg)
{
    Entry *entry = PEEK(self->entry);
    PyObject *conn = PEEK(self->conn);
    Py_VISIT(self->shard);
    Py_VISIT(entry);
    Py_VISIT(conn);
    return 0;
}

static void
lease_finalize(Lease *self)
{
    if (PEEK(self->entry) == NULL)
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
    Entry *entry = PEEK(self->entry);
    PyObject *conn = PEEK(self->conn);
    PyObject_GC_UnTrack(self);
    if (self->weakrefs != NULL)
        PyObject_ClearWeakRefs((PyObject *)self);
    Py_XDECREF(entry);
    Py_XDECREF(conn);
    Py_XDECREF(self->shard);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *
lease_conn(Lease *self, void *Py_UNUSED(closure))
{
    if (!atomic_load(&self->held))
        return PyErr_Format(PoolError, "this lease has ended: acquire another");
    PyObject *conn = PEEK(self->conn);
    return Py_NewRef(conn);
}

static PyObject *
lease_get_entry(Lease *self, void *Py_UNUSED(closure))
{
    Entry *entry = atomic_load(&self->entry);
    return Py_NewRef(entry != NULL ? (PyObject *)entry : Py_None);
}

static int
lease_set_entry(Lease *self, PyObject *value, void *Py_UNUSED(closure))
{
    if (value == NULL)
        return refuse_delete();
    if (value != Py_None && !expect(value, &EntryType))
        return -1;
    Entry *old = atomic_exchange(&self->entry, (Entry *)unless_none(value));
    Py_XDECREF(old);
    return 0;
}

static PyObject *
lease_hand_out(Lease *self, PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(hand_out(self, now()));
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

static PyObject *
lease_stow(Lease *self, PyObject *Py_UNUSED(ignored))
{
    Entry *entry = PEEK(self->entry);
    double moment = now();
    int stowed = entry != NULL && usable(gate_of(self->shard), entry, moment) ? stow(self, moment) : 0;
    return stowed < 0 ? NULL : PyBool_FromLong(stowed);
}

static PyTypeObject LeaseType = {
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
        {"_claim", METHOD(lease_claim), METH_NOARGS, NULL},
        {"_count_op", METHOD(lease_count_op), METH_O, NULL},
        {"_meta", METHOD(lease_meta), METH_O, NULL},
        {"_stow", METHOD(lease_stow), METH_NOARGS, NULL},
        {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
        {0},
    },
    .tp_members = (PyMemberDef[]){
        {"_shard", T_OBJECT_EX, offsetof(Lease, shard), READONLY, NULL},
        {0},
    },
    .tp_getset = (PyGetSetDef[]){
        {"conn", (getter)lease_conn, NULL,
         "The driver's own connection. Raises `PoolError` once the lease has ended.", NULL},
        {"_entry", (getter)lease_get_entry, (setter)lease_set_entry, NULL, NULL},
        INT_FIELD(Lease, _ops),
        {0},
    },
};

/* BlockingLeaseBase */

static PyObject *
slow_return(Lease *lease, bool commit, PyObject *error)
{
    return PyObject_CallMethodObjArgs(
        (PyObject *)lease, names.return_, commit ? Py_True : Py_False, error, NULL);
}

/* Call a hook with the connection. Returns what it raised, or NULL. */
static inline PyObject *
call_hook(PyObject *hook, Lease *lease)
{
    PyObject *args[] = {NULL, PEEK(lease->conn)};
    PyObject *result = PyObject_Vectorcall(hook, args + 1, 1 | PY_VECTORCALL_ARGUMENTS_OFFSET, NULL);
    if (result == NULL)
        return take_error();
    Py_DECREF(result);
    return NULL;
}

/* Whether a finalizer has brought us here from inside a pool's lock, where no hook may run. */
static inline bool
hooks_must_wait(Shard *shard)
{
    return (shard->commit != NULL || shard->reset != NULL) && PyDict_GET_SIZE(shard->locking)
           && PyDict_Contains(shard->locking, shard->thread);
}

static inline PyObject *
return_clean(Lease *lease, bool commit)
{
    Shard *shard = lease->shard;
    PyObject *error, *result;
    if (PEEK(shard->owner) != (int64_t)PyThread_get_thread_ident() || PEEK(lease->_ops)
        || hooks_must_wait(shard))
        return slow_return(lease, commit, Py_None);
    if (commit && shard->commit != NULL && (error = call_hook(shard->commit, lease)) != NULL) {
        if ((result = slow_return(lease, false, error)) == NULL) {
            Py_DECREF(error);
            return NULL;
        }
        Py_DECREF(result);
        restore_error(error);
        return NULL;
    }
    Entry *entry = PEEK(lease->entry);
    double moment = now();
    if (entry == NULL || !usable(gate_of(shard), entry, moment))
        return slow_return(lease, false, Py_None);
    if (shard->reset != NULL && (error = call_hook(shard->reset, lease)) != NULL) {
        result = PyObject_CallMethodOneArg((PyObject *)lease, names.after_reset, error);
        Py_DECREF(error);
        return result;
    }
    int stowed = stow(lease, moment);
    if (stowed == 0)
        return PyObject_CallMethodOneArg((PyObject *)lease, names.after_reset, Py_None);
    return stowed < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *
lease_enter(Lease *self, PyObject *Py_UNUSED(ignored))
{
    return lease_conn(self, NULL);
}

static PyObject *
lease_exit(Lease *self, PyObject *const *args, Py_ssize_t count)
{
    if (count != 3)
        return PyErr_Format(PyExc_TypeError, "__exit__() takes 3 arguments");
    if (!claim(self))
        Py_RETURN_NONE;
    if (args[0] == Py_None)
        return return_clean(self, true);
    return slow_return(self, false, args[1] == Py_None ? args[0] : args[1]);
}

static PyObject *
lease_release(Lease *self, PyObject *Py_UNUSED(ignored))
{
    if (!claim(self))
        Py_RETURN_NONE;
    return return_clean(self, false);
}

static PyTypeObject BlockingLeaseType = {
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
