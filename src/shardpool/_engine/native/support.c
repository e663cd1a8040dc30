#include "support.h"

#define FIELD_AT(kind, self, offset) ((_Atomic kind *)((char *)(self) + (size_t)(offset)))

int
refuse_delete(void)
{
    PyErr_SetString(PyExc_AttributeError, "this attribute cannot be deleted");
    return -1;
}

PyObject *
get_int(PyObject *self, void *offset)
{
    return PyLong_FromLongLong(atomic_load(FIELD_AT(int64_t, self, offset)));
}

int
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

PyObject *
get_float(PyObject *self, void *offset)
{
    return PyFloat_FromDouble(atomic_load(FIELD_AT(double, self, offset)));
}

int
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

bool
expect(PyObject *object, PyTypeObject *type)
{
    if (PyObject_TypeCheck(object, type))
        return true;
    PyErr_Format(PyExc_TypeError, "expected %s, not %s", type->tp_name, Py_TYPE(object)->tp_name);
    return false;
}

PyObject *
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

void
restore_error(PyObject *error)
{
    if (error != NULL)
        PyErr_Restore(Py_NewRef(Py_TYPE(error)), error, PyException_GetTraceback(error));
}

PyObject *
import_from(const char *module_name, const char *name)
{
    PyObject *module = PyImport_ImportModule(module_name);
    PyObject *found = module != NULL ? PyObject_GetAttrString(module, name) : NULL;
    Py_XDECREF(module);
    return found;
}

PyObject *
unless_none(PyObject *object)
{
    return object == Py_None ? NULL : Py_NewRef(object);
}

PyObject *
pool_error(const char *message)
{
    PyObject *type = import_from("shardpool._errors", "PoolError");
    if (type != NULL)
        PyErr_SetString(type, message);
    Py_XDECREF(type);
    return NULL;
}
