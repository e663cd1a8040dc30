/* read_stacks, for _runtime/stacks.py, which says why the other threads must stand still.
 *
 * The one public call that runs our code while they do is PyUnstable_GC_VisitObjects. We read the
 * interpreter's own frames there, as a frame object made for another thread would keep its locals
 * alive. Their layout is private, so on other versions than these it gives None. */

#define Py_BUILD_CORE_MODULE
#include "engine.h"

#if defined(Py_GIL_DISABLED) && PY_VERSION_HEX < 0x030F0000
#if PY_VERSION_HEX < 0x030E0000
#include <internal/pycore_frame.h>
#else
#include <internal/pycore_interpframe.h>
#endif

typedef struct {
    struct call {
        unsigned long thread;
        PyCodeObject *code;
        int offset;
    } *calls;
    size_t count, room;
} call_list;

/* It may neither wait nor make an object. Its caller holds the lock on the list of threads. */
static int
note_calls(PyObject *Py_UNUSED(first), void *argument)
{
    call_list *list = argument;
    PyThreadState *thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
    for (; thread != NULL; thread = thread->next) {
        _PyInterpreterFrame *frame = _PyFrame_GetFirstComplete(thread->current_frame);
        for (; frame != NULL; frame = _PyFrame_GetFirstComplete(frame->previous)) {
            if (list->count == list->room) {
                struct call *more = realloc(list->calls, (2 * list->room + 256) * sizeof *more);
                if (more == NULL)
                    return 0;
                list->calls = more;
                list->room = 2 * list->room + 256;
            }
            list->calls[list->count++] = (struct call){
                thread->thread_id,
                (PyCodeObject *)PyUnstable_InterpreterFrame_GetCode(frame),
                PyUnstable_InterpreterFrame_GetLasti(frame),
            };
        }
    }
    return 0; /* visit no other object */
}

PyObject *
read_stacks(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    call_list list = {0};
    PyUnstable_GC_VisitObjects(note_calls, &list);
    PyObject *result = PyList_New(0);
    for (size_t i = 0; i < list.count; i++) {
        PyCodeObject *code = list.calls[i].code;
        if (result != NULL) {
            int line = PyCode_Addr2Line(code, list.calls[i].offset);
            PyObject *item = Py_BuildValue(
                "kOiO", list.calls[i].thread, code->co_filename, line, code->co_name);
            if (item == NULL || PyList_Append(result, item) < 0)
                Py_CLEAR(result);
            Py_XDECREF(item);
        }
        Py_DECREF(code);
    }
    free(list.calls);
    return result;
}
#else
PyObject *
read_stacks(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    Py_RETURN_NONE;
}
#endif
