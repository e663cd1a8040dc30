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

static bool
load_globals(void)
{
    PyObject *errors = PyImport_ImportModule("shardpool._errors");
    if (errors == NULL)
        return false;
    PoolError = PyObject_GetAttrString(errors, "PoolError");
    Py_DECREF(errors);
    return PoolError && (names.after_reset = PyUnicode_InternFromString("_after_reset"))
           && (names.checkout = PyUnicode_InternFromString("_checkout"))
           && (names.collected = PyUnicode_InternFromString("_collected"))
           && (names.return_ = PyUnicode_InternFromString("_return"))
           && (names.settle = PyUnicode_InternFromString("settle"))
           && (names.shard = PyUnicode_InternFromString("_shard"));
}

PyMODINIT_FUNC
PyInit__native(void)
{
    PyTypeObject *types[] = {
        &EntryType, &GateType, &RingType, &ShardType, &LeaseType, &BlockingLeaseType, &PoolType,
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
