/* Plumbing for the Python types. It keeps no object of any one interpreter. */

#ifndef SHARDPOOL_SUPPORT_H
#define SHARDPOOL_SUPPORT_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include "common.h"

#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* Interned once, when the module is imported. */
PRIVATE extern struct names {
    PyObject *after_commit, *after_reset, *await, *checkout, *collected, *enter, *give_up, *return_,
        *leave, *end_job, *function, *new_lock, *settle, *shard, *waited, *wake;
    PyObject *cancelled, *current_job, *note_borrower;
    PyObject *states[5]; /* of a future, in the order that job.c numbers them */
} names;

/* Scalar fields are atomic, and Python reads and writes them sequentially consistently. */

#define INT_FIELD(type, name) {#name, get_int, set_int, NULL, (void *)offsetof(type, name)}
#define FLOAT_FIELD(type, name) {#name, get_float, set_float, NULL, (void *)offsetof(type, name)}

PRIVATE PyObject *get_int(PyObject *self, void *offset);
PRIVATE int set_int(PyObject *self, PyObject *value, void *offset);
PRIVATE PyObject *get_float(PyObject *self, void *offset);
PRIVATE int set_float(PyObject *self, PyObject *value, void *offset);
PRIVATE int refuse_delete(void);

/* Whether `object` is a `type`. If not, a TypeError is set. */
PRIVATE bool expect(PyObject *object, PyTypeObject *type);
/* A new reference, or NULL for None. */
PRIVATE PyObject *unless_none(PyObject *object);
/* From the calling interpreter's own copy of the module. */
PRIVATE PyObject *import_from(const char *module_name, const char *name);
/* Raise PoolError, and give NULL. */
PRIVATE PyObject *pool_error(const char *message);
/* Take the exception that is being raised, with its traceback. */
PRIVATE PyObject *take_error(void);
/* Undo take_error. Steals the reference. */
PRIVATE void restore_error(PyObject *error);

#endif
