"""While a machine sleeps, its wall and boot clocks go on, and its monotonic one does not."""

import subprocess
import sys

import pytest

from tests.support.threads import run_script

CLOCKS = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <time.h>
long asleep, reset;
int clock_gettime(clockid_t clock, struct timespec *time) {
    int (*real)(clockid_t, struct timespec *) = dlsym(RTLD_NEXT, "clock_gettime");
    int result = real(clock, time);
    if (clock == CLOCK_BOOTTIME)
        time->tv_sec += asleep;
    if (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE)
        time->tv_sec += asleep + reset;
    return result;
}
/* Some builds of Python time their locks by the wall clock, which the kernel has not moved. */
int sem_timedwait(void *semaphore, const struct timespec *until) {
    int (*real)(void *, const struct timespec *) = dlsym(RTLD_NEXT, "sem_timedwait");
    return real(semaphore, &(struct timespec){until->tv_sec - asleep - reset, until->tv_nsec});
}
"""

SCRIPT = """
import ctypes, os
from tests.support.rig import KINDS, Rig

def move(name, seconds):
    ctypes.c_long.in_dll(ctypes.CDLL(os.environ["LD_PRELOAD"]), name).value += seconds

for kind in KINDS:
    for hooks in (), ["recycle"]:  # without a check, a hit reads a coarser clock
        rig = Rig(kind)
        a = rig.start(hooks=hooks)
        [conn] = a.use()
        move("reset", 3600)
        assert a.use() == [conn], "setting the clock is no sleep"
        move("asleep", 100)
        assert a.use() == [conn]
        assert not hooks or min(conn.metas[-1].age, conn.metas[-1].idle_for) >= 100
        move("asleep", 601)
        assert a.use() != [conn]
        rig.finish()
print("done")
"""

if sys.platform == "linux":  # the clocks, and the way to move them, are its own

    @pytest.mark.long
    def test_sleep_counts_as_age_and_idleness(tmp_path, monkeypatch):
        library = tmp_path / "clocks.so"
        command = ["cc", "-shared", "-fPIC", "-o", library, "-xc", "-", "-ldl"]
        subprocess.run(command, input=CLOCKS, text=True, check=True)
        monkeypatch.setenv("LD_PRELOAD", str(library))
        assert run_script(SCRIPT) == "done"
