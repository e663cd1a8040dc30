/* The native engine. Its parts are headers of one translation unit, so that a whole checkout
 * inlines into one function. No part takes a lock or needs the GIL. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include "ring.h"

#include "base.h"
#include "ring_type.h"
#include "shard.h"
#include "lease.h"
#include "pool.h"
#include "awaiting.h"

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

static PyObject *
import_from(const char *module_name, const char *name)
{
    PyObject *module = PyImport_ImportModule(module_name);
    PyObject *found = module != NULL ? PyObject_GetAttrString(module, name) : NULL;
    Py_XDECREF(module);
    return found;
}

#define INTERN(field, text) (names.field = PyUnicode_InternFromString(text))

static bool
load_globals(void)
{
    coarse_tick = COARSE_TICK();
    return (PoolError = import_from("shardpool._errors", "PoolError"))
           && (get_running_loop = import_from("asyncio", "_get_running_loop"))
           && (wait_for = import_from("asyncio", "wait_for"))
           && INTERN(after_commit, "_after_commit") && INTERN(after_reset, "_after_reset")
           && INTERN(await, "__await__") && INTERN(checkout, "_checkout")
           && INTERN(collected, "_collected") && INTERN(enter, "_enter")
           && INTERN(return_, "_return") && INTERN(settle, "settle") && INTERN(shard, "_shard");
}

PyMODINIT_FUNC
PyInit__native(void)
{
    PyTypeObject *types[] = {
        &EntryType, &GateType, &RingType, &ShardType, &LeaseType, &BlockingLeaseType, &PoolType,
        &BlockingPoolType, &DoneType, &CallType, &AcquiringType,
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
