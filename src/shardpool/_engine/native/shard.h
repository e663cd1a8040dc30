/* The steps of a hit, inline so that they cost no call. */

#ifndef SHARDPOOL_SHARD_H
#define SHARDPOOL_SHARD_H

#include "engine.h"

#ifdef HAVE_FORK
#define PROCESS_ID() getpid()
#else
#define PROCESS_ID() 0
#endif

/* The running loop or None, as an address to compare and never to use. */
static inline const void *
running_loop(PyObject *get_running_loop)
{
    PyObject *loop = PyObject_CallNoArgs(get_running_loop);
    if (loop == NULL)
        PyErr_Clear();
    Py_XDECREF(loop);
    return loop;
}

static inline Flags *
flags_of(Shard *shard)
{
    return atomic_load(&shard->flags);
}

/* Whether a connection that it puts away could be wanted by someone. */
static inline bool
awaited(Shard *shard)
{
    return atomic_load(&flags_of(shard)->busy) || atomic_load(&shard->in_queue.waiting)
           || atomic_load(&shard->ended);
}

static inline bool
diverted(Shard *shard)
{
    return awaited(shard) || atomic_load(&shard->has_owner_jobs);
}

/* Whether a finalizer has brought the owner here from inside a pool's lock, where no hook runs. */
static inline bool
inside_lock(Shard *shard)
{
    if (!PyDict_GET_SIZE(shard->locking))
        return false;
    PyObject *thread = PyLong_FromUnsignedLong(PyThread_get_thread_ident());
    int inside = thread != NULL ? PyDict_Contains(shard->locking, thread) : -1;
    Py_XDECREF(thread);
    if (inside < 0)
        PyErr_Clear(); /* the slow path asks again */
    return inside;
}

/* Whether this is a forked child's copy of the shard. */
static inline bool
inherited(Shard *shard)
{
    return shard->mark_byte != NULL ? !*shard->mark_byte : shard->pid != PROCESS_ID();
}

/* Whether the caller is the owner, and may run the hooks of a return. */
static inline bool
at_home(Shard *shard)
{
    if (inherited(shard))
        return false;
    if (shard->loop != NULL)
        return shard->loop == running_loop(shard->get_running_loop);
    if (PEEK(shard->owner) != (int64_t)PyThread_get_thread_ident())
        return false;
    return !(shard->renew || shard->commit || shard->reset) || !inside_lock(shard);
}

/* Run a hook as far as it goes without awaiting. Returns its trouble, or NULL if it had none. */
static inline PyObject *
call_hook(Shard *shard, PyObject *hook, PyObject *conn, PyObject *meta)
{
    PyObject *args[] = {NULL, conn, meta};
    size_t count = (meta != NULL ? 2 : 1) | PY_VECTORCALL_ARGUMENTS_OFFSET;
    PyObject *result = PyObject_Vectorcall(hook, args + 1, count, NULL);
    if (result == NULL)
        return take_error();
    if (shard->loop != NULL)
        return start_awaiting(result);
    Py_DECREF(result);
    return NULL;
}

static inline int64_t
idle_count(Shard *shard)
{
    return PyList_GET_SIZE(shard->idle) + cache_count(&shard->cache);
}

/* As the owner, take the next connection if that needs no lock. A new reference, or NULL. */
static inline Connection *
take(Shard *shard)
{
    Connection *connection = cache_pop(&shard->cache);
    if (connection != NULL || shard->ring == NULL || !shard->moves_freely
        || PyList_GET_SIZE(shard->idle) || !shard_try_grow(&shard->in_queue))
        return connection;
    connection = ring_pop(&shard->ring->ring);
    if (connection == NULL || !PyObject_TypeCheck(connection, &ConnectionType)) {
        atomic_fetch_sub(&shard->in_queue.size, 1);
        Py_XDECREF(connection);
        return NULL;
    }
    int64_t id = PEEK(shard->id);
    connection_move_to(connection, id);
    POKE(shard->unparked, PEEK(shard->unparked) + (PEEK(connection->opener) != id));
    return connection;
}

static inline Lease *
new_lease(PyTypeObject *type, Shard *shard)
{
    Lease *lease = (Lease *)type->tp_alloc(type, 0);
    if (lease != NULL)
        lease->shard = (Shard *)Py_NewRef(shard);
    return lease;
}

/* A lease, not yet handed out, on the next connection if that needs no lock; else None. */
static inline PyObject *
lend(Shard *shard)
{
    if (diverted(shard))
        Py_RETURN_NONE;
    /* Allocated first, so that no failure can come while we have a connection in hand. */
    Lease *lease = new_lease(shard->lease_type, shard);
    if (lease == NULL)
        return NULL;
    Connection *connection = take(shard);
    if (connection == NULL) {
        Py_DECREF(lease);
        Py_RETURN_NONE;
    }
    POKE(lease->connection, connection);
    return (PyObject *)lease;
}

/* Whether the owner may be in a thread pool's job. */
static inline bool
may_be_job(Shard *shard)
{
    PyObject *job = NULL;
    if (PEEK(shard->runs_jobs))
        return true;
    (void)PyContextVar_Get(shard->job_variable, Py_None, &job); /* it fails only on a wrong type */
    Py_XDECREF(job);
    return job != Py_None;
}

/* Whether the owner of a thread's shard is in no task and no job. Either has a context of its own,
 * so the answer holds until the thread switches context. */
static inline bool
is_plain_thread(Shard *shard)
{
    PyThreadState *thread = PyThreadState_Get();
    uint64_t context = thread->context_ver;
    if (PEEK(shard->plain_context) == context && PEEK(shard->plain_thread) == thread->id)
        return true;
    if (may_be_job(shard) || running_loop(shard->get_running_loop) != Py_None)
        return false;
    POKE(shard->plain_thread, thread->id);
    POKE(shard->plain_context, context);
    return true;
}

/* A weak reference to the running task, or None. A task that has ended may hold the lease, in its
 * result or its error, and so must be free to go. One reference serves a task's run of checkouts. */
static inline PyObject *
weak_task(Shard *shard)
{
    PyObject *task = PyObject_CallOneArg(shard->task_of, shard->loop);
    if (task == NULL || task == Py_None)
        return task;
    PyWeakReference *last = (PyWeakReference *)shard->last_task;
    if (last == NULL || PEEK(*(_Atomic(PyObject *) *)&last->wr_object) != task)
        Py_XSETREF(shard->last_task, PyWeakref_NewRef(task, NULL));
    Py_DECREF(task);
    return Py_XNewRef(shard->last_task);
}

/* 1 if the caller may have the connection, 0 if its job is cancelled, -1 on an error. */
static inline int
note_borrower(Lease *lease, Connection *connection)
{
    Shard *shard = lease->shard;
    if (shard->loop == NULL ? !is_plain_thread(shard) : may_be_job(shard)) {
        PyObject *answer = PyObject_CallMethodNoArgs((PyObject *)lease, names.note_borrower);
        Py_XDECREF(answer);
        if (answer != Py_True)
            return answer != NULL ? 0 : -1;
    }
    if (shard->loop != NULL) {
        PyObject *task = weak_task(shard);
        if (task == NULL)
            return -1;
        set_borrower(connection, &connection->task, task);
    }
    return 1;
}

/* 1 if the connection is now the caller's, 0 if it may not be, -1 on an error. */
static inline int
hand_out(Lease *lease, double moment)
{
    Shard *shard = lease->shard;
    Connection *connection = PEEK(lease->connection);
    if (connection == NULL || PEEK(lease->conn) != NULL
        || !usable(flags_of(shard), connection, moment))
        return 0;
    int noted = note_borrower(lease, connection);
    if (noted <= 0)
        return noted;
    connection_lease(connection, moment);
    POKE(shard->acquires, PEEK(shard->acquires) + 1);
    POKE(lease->conn, Py_NewRef(conn_of(connection)));
    atomic_store_explicit(&lease->held, true, memory_order_release);
    return 1;
}

#endif
