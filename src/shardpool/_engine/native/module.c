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

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "shardpool._engine._native",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){
        {"now", module_now, METH_NOARGS, NULL},
        {"advance_clock", module_advance_clock, METH_O, NULL},
        {"forget_shards", module_forget_shards, METH_NOARGS, NULL},
        {0},
    },
};

#define INTERN(field, text) (names.field = PyUnicode_InternFromString(text))

static bool
load_globals(void)
{
    coarse_tick = COARSE_TICK();
    return INTERN(after_commit, "_after_commit") && INTERN(after_reset, "_after_reset")
           && INTERN(await, "__await__") && INTERN(checkout, "_checkout")
           && INTERN(collected, "_collected") && INTERN(enter, "_enter")
           && INTERN(give_up, "give_up") && INTERN(return_, "_return") && INTERN(settle, "settle")
           && INTERN(shard, "_shard") && INTERN(wake, "wake");
}

PyMODINIT_FUNC
PyInit__native(void)
{
    PyTypeObject *types[] = {
        &ConnectionType, &FlagsType, &RingType, &WaitQueueType, &WaiterType, &WakerType, &ShardType,
        &LeaseType, &BlockingLeaseType, &PoolType, &BlockingPoolType, &DoneType, &CallType,
        &AcquiringType,
    };
    PyObject *module = load_globals() ? PyModule_Create(&definition) : NULL;
    if (module == NULL)
        return NULL;
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        if (PyModule_AddType(module, types[i]) < 0) {
            Py_DECREF(module);
            return NULL;
        }
    }
#ifdef Py_GIL_DISABLED
    PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
