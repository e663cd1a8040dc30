/* The clock, EntryBase and Gate (twins of python/base.py), and what the other parts share. */

#define PARKED 0

#define PEEK(field) atomic_load_explicit(&(field), memory_order_relaxed)
#define POKE(field, value) atomic_store_explicit(&(field), (value), memory_order_relaxed)
#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* Set once, when the module is imported. */
static PyObject *PoolError, *get_running_loop, *wait_for;
static struct {
    PyObject *after_commit, *after_reset, *await, *checkout, *collected, *enter, *return_, *settle,
        *shard;
} names;

/* Scalar fields are atomic, and Python reads and writes them sequentially consistently. */

#define INT_FIELD(type, name) {#name, get_int, set_int, NULL, (void *)offsetof(type, name)}
#define FLOAT_FIELD(type, name) {#name, get_float, set_float, NULL, (void *)offsetof(type, name)}
#define FIELD_AT(kind, self, offset) ((_Atomic kind *)((char *)(self) + (size_t)(offset)))

static int
refuse_delete(void)
{
    PyErr_SetString(PyExc_AttributeError, "this attribute cannot be deleted");
    return -1;
}

static PyObject *
get_int(PyObject *self, void *offset)
{
    return PyLong_FromLongLong(atomic_load(FIELD_AT(int64_t, self, offset)));
}

static int
set_int(PyObject *self, PyObject *value, void *offset)
{
    if (value == NULL)
        return refuse_delete();
    int64_t number = PyLong_AsLongLong(value);
    if (number == -1 && PyErr_Occurred())
        return -1;
    atomic_store(FIELD_AT(int64_t, self, offset), number);
    return 0;
}

static PyObject *
get_float(PyObject *self, void *offset)
{
    return PyFloat_FromDouble(atomic_load(FIELD_AT(double, self, offset)));
}

static int
set_float(PyObject *self, PyObject *value, void *offset)
{
    if (value == NULL)
        return refuse_delete();
    double number = PyFloat_AsDouble(value);
    if (number == -1.0 && PyErr_Occurred())
        return -1;
    atomic_store(FIELD_AT(double, self, offset), number);
    return 0;
}

static bool
expect(PyObject *object, PyTypeObject *type)
{
    if (PyObject_TypeCheck(object, type))
        return true;
    PyErr_Format(PyExc_TypeError, "expected %s, not %s", type->tp_name, Py_TYPE(object)->tp_name);
    return false;
}

/* Take the exception that is being raised, with its traceback. */
static PyObject *
take_error(void)
{
#if PY_VERSION_HEX >= 0x030C0000
    return PyErr_GetRaisedException();
#else
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    if (type == NULL)
        return NULL;
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback != NULL)
        PyException_SetTraceback(error, traceback);
    Py_DECREF(type);
    Py_XDECREF(traceback);
    return error;
#endif
}

/* Undo take_error. Steals the reference. */
static void
restore_error(PyObject *error)
{
    if (error != NULL)
        PyErr_Restore(Py_NewRef(Py_TYPE(error)), error, PyException_GetTraceback(error));
}

/* The running loop or None, as an address to compare and never to use. */
static inline const void *
running_loop(void)
{
    PyObject *loop = PyObject_CallNoArgs(get_running_loop);
    if (loop == NULL)
        PyErr_Clear();
    Py_XDECREF(loop);
    return loop;
}

/* The clock */

static _Atomic double skew; /* written only by tests */

static inline double
now(void)
{
#if PY_VERSION_HEX >= 0x030D0000
    PyTime_t nanoseconds;
    (void)PyTime_MonotonicRaw(&nanoseconds);
#else
    _PyTime_t nanoseconds = _PyTime_GetMonotonicClock();
#endif
    return (double)nanoseconds * 1e-9 + PEEK(skew);
}

/* A clock that is several times cheaper to read, and is behind by about `coarse_tick`. */

static double coarse_tick; /* set once, when the module is imported */

#ifdef CLOCK_MONOTONIC_COARSE
static inline double
coarse(int (*query)(clockid_t, struct timespec *))
{
    struct timespec time = {0};
    (void)query(CLOCK_MONOTONIC_COARSE, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}
#define COARSE_NOW() (coarse(clock_gettime) + PEEK(skew))
#define COARSE_TICK() coarse(clock_getres)
#else
#define COARSE_NOW() now()
#define COARSE_TICK() 0.0
#endif

static PyObject *
module_now(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return PyFloat_FromDouble(now());
}

static PyObject *
module_advance_clock(PyObject *Py_UNUSED(module), PyObject *argument)
{
    double seconds = PyFloat_AsDouble(argument);
    if (seconds == -1.0 && PyErr_Occurred())
        return NULL;
    atomic_store(&skew, atomic_load(&skew) + seconds);
    Py_RETURN_NONE;
}

/* EntryBase. Written only by whoever has it in hand. */

typedef struct {
    PyObject_HEAD
    PyObject *conn;
    _Atomic double born, expires, idle_since;
    _Atomic int64_t uses, generation, home, opener;
} Entry;

static inline PyObject *
entry_conn(Entry *entry)
{
    return entry->conn != NULL ? entry->conn : Py_None;
}

static int
entry_traverse(Entry *self, visitproc visit, void *arg)
{
    Py_VISIT(self->conn);
    return 0;
}

static void
entry_dealloc(Entry *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->conn);
    Py_TYPE(self)->tp_free(self);
}

static PyTypeObject EntryType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shardpool._engine._native.EntryBase",
    .tp_basicsize = sizeof(Entry),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = PyType_GenericNew,
    .tp_traverse = (traverseproc)entry_traverse,
    .tp_dealloc = (destructor)entry_dealloc,
    .tp_members = (PyMemberDef[]){{"conn", T_OBJECT_EX, offsetof(Entry, conn), 0, NULL}, {0}},
    .tp_getset = (PyGetSetDef[]){
        FLOAT_FIELD(Entry, born),
        FLOAT_FIELD(Entry, expires),
        FLOAT_FIELD(Entry, idle_since),
        INT_FIELD(Entry, uses),
        INT_FIELD(Entry, generation),
        INT_FIELD(Entry, home),
        INT_FIELD(Entry, opener),
        {0},
    },
};

/* Gate. Written under the pool's lock; padded, so that nothing else writes the line that hits read. */

typedef struct {
    PyObject_HEAD
    char pad0[CACHE_LINE];
    _Atomic int64_t busy, generation;
    _Atomic double idle_timeout, max_uses;
    char pad1[CACHE_LINE];
} Gate;

static inline bool
usable(Gate *gate, Entry *entry, double moment)
{
    return PEEK(entry->generation) == atomic_load(&gate->generation)
           && moment < PEEK(entry->expires)
           && moment - PEEK(entry->idle_since) < PEEK(gate->idle_timeout)
           && (double)PEEK(entry->uses) < PEEK(gate->max_uses);
}

static PyObject *
gate_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(kwargs))
{
    Gate *self = (Gate *)type->tp_alloc(type, 0);
    if (self != NULL) {
        POKE(self->idle_timeout, INFINITY);
        POKE(self->max_uses, INFINITY);
    }
    return (PyObject *)self;
}

static PyObject *
gate_usable(Gate *self, PyObject *const *args, Py_ssize_t count)
{
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "usable() takes an entry and a moment");
    double moment = PyFloat_AsDouble(args[1]);
    if (PyErr_Occurred() || !expect(args[0], &EntryType))
        return NULL;
    return PyBool_FromLong(usable(self, (Entry *)args[0], moment));
}

static PyTypeObject GateType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shardpool._engine._native.Gate",
    .tp_basicsize = sizeof(Gate),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = gate_new,
    .tp_methods = (PyMethodDef[]){{"usable", METHOD(gate_usable), METH_FASTCALL, NULL}, {0}},
    .tp_getset = (PyGetSetDef[]){
        INT_FIELD(Gate, busy),
        INT_FIELD(Gate, generation),
        FLOAT_FIELD(Gate, idle_timeout),
        FLOAT_FIELD(Gate, max_uses),
        {0},
    },
};
