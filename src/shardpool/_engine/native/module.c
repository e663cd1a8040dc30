/* The native engine. engine.h lists its parts. None of them needs the GIL.
 *
 * Its types are static, and every interpreter that shares the main one's GIL shares them. */

#include "engine.h"

struct names names;
struct epoch epoch;
_Atomic double skew;
double coarse_tick;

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

static PyObject *
module_forget_shards(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    atomic_fetch_add(&epoch.value, 1);
    Py_RETURN_NONE;
}

#define INTERN(field, text) (names.field = PyUnicode_InternFromString(text))

static bool
load_globals(void)
{
    coarse_tick = COARSE_TICK();
    return INTERN(after_commit, "_after_commit") && INTERN(after_reset, "_after_reset")
           && INTERN(await, "__await__") && INTERN(checkout, "_checkout")
           && INTERN(collected, "_collected") && INTERN(enter, "_enter")
           && INTERN(give_up, "give_up") && INTERN(return_, "_return") && INTERN(settle, "settle")
           && INTERN(waited, "waited")
           && INTERN(leave, "_leave") && INTERN(cancelled, "cancelled")
           && INTERN(note_borrower, "_note_borrower") && INTERN(current_job, "current_job")
           && INTERN(new_lock, "new_lock") && INTERN(states[0], "PENDING")
           && INTERN(states[1], "RUNNING") && INTERN(states[2], "FINISHED")
           && INTERN(states[3], "CANCELLED") && INTERN(states[4], "CANCELLED_AND_NOTIFIED")
           && INTERN(end_job, "end_job") && INTERN(function, "function")
           && INTERN(shard, "_shard") && INTERN(wake, "wake");
}

static PyTypeObject *types[] = {
    &ConnectionType, &FlagsType, &RingType, &WaitQueueType, &WaiterType, &WakerType, &ShardType,
    &LeaseType, &BlockingLeaseType, &PoolType, &BlockingPoolType, &DoneType, &CallType,
    &AcquiringType, &JobType, &BatchType, &TallyType, NULL,
};

static int
add_types(PyObject *module)
{
    for (PyTypeObject **type = types; *type != NULL; type++) {
        if (PyModule_AddType(module, *type) < 0)
            return -1;
    }
    return 0;
}

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "shardpool._engine._native",
    .m_methods = (PyMethodDef[]){
        {"now", module_now, METH_NOARGS, NULL},
        {"advance_clock", module_advance_clock, METH_O, NULL},
        {"forget_shards", module_forget_shards, METH_NOARGS, NULL},
        {"read_stacks", read_stacks, METH_NOARGS, NULL},
        {0},
    },
    .m_slots = (PyModuleDef_Slot[]){
        {Py_mod_exec, add_types},
#ifdef Py_GIL_DISABLED
        {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
        {0},
    },
};

/* From 3.13 this runs in the main interpreter, whichever one imports us, so what is made here
 * outlives every subinterpreter. */
PyMODINIT_FUNC
PyInit__native(void)
{
    if (names.wake == NULL && !load_globals())
        return NULL;
    for (PyTypeObject **type = types; *type != NULL; type++) {
        if (PyType_Ready(*type) < 0)
            return NULL;
    }
    return PyModuleDef_Init(&definition);
}
