"""Finds the accesses at which a change of thread can matter, and makes them steps.

Every field of the library's objects is watched, and so is each list or deque that a constructor
stores. Two accesses *race* if they are to one place, one writes, and nothing orders them. Stopping
a thread anywhere else gives no new behaviour. No field is named here, so the library can change.
"""

import sys
from _thread import get_ident
from abc import ABC
from collections import deque
from functools import partial
from typing import Generic

from .scheduler import Scheduler

READS = "__len__ __iter__ __getitem__ __contains__ copy"
WRITES = "__setitem__ __delitem__ append appendleft extend insert pop popleft remove clear"


class Place:
    """One field of one object, or the contents of one container."""

    __slots__ = ("owner", "write", "reads", "clock")

    def __init__(self, owner):
        self.owner = owner  # kept, so that its id is not reused and no finalizer runs in a race
        self.write = None  # the last, as (task, its time, the instruction)
        self.reads = {}  # each task's last since then
        self.clock = {}  # what a racing write passes to whoever sees it


class Races:
    """What one exploration has learnt. Used only by the scheduler's current thread."""

    def __init__(self, monkeypatch):
        self._patch = partial(monkeypatch.setattr, raising=False)
        self._changing = set()  # the (class, field) pairs that are written during the race
        self._racing = set()  # the instructions that have been seen to race
        self._stepping = set()  # those of them that are steps; fixed for a whole pass
        self._known = 0  # how much had been learnt when this pass began
        self.begin(Scheduler([]))

    def adopt(self):
        """Between passes: put what has been learnt to use, and say whether any of it is new."""
        known, self._known = self._known, len(self._changing) + len(self._racing)
        self._stepping = self._racing.copy()
        return self._known > known

    def begin(self, scheduler):
        self.scheduler = scheduler
        self._places = {}
        self._serials = {}

    def touch(self, owner, field, writes, frame):
        """Note an access that `frame` is about to make, as a step if it is known to race."""
        task = self.scheduler.racer
        if task is None or task.ident != get_ident():
            return
        instruction = (id(frame.f_code), frame.f_lasti)
        if racing := instruction in self._stepping:
            self.scheduler.step()
        key = (id(owner), field)
        place = self._places.get(key) or self._places.setdefault(key, Place(owner))
        clock = task.clock
        for earlier in (place.write, *place.reads.values()) if writes else (place.write,):
            if earlier is not None and clock.get(earlier[0], 0) < earlier[1]:
                self._racing.update((instruction, earlier[2]))
        if writes:
            place.write, place.reads = (task, clock[task], instruction), {}
        else:
            place.reads[task] = (task, clock[task], instruction)
        if racing:
            task.observe(place.clock)
            if writes:
                task.signal(place.clock)

    def watch(self, modules):
        """Route accesses to the plain classes of `modules` through `touch`."""
        containers = {kind: self._watched(kind) for kind in (list, deque)}

        def write(owner, field, value):
            frame = sys._getframe(1)
            if frame.f_code.co_name == "__init__":
                if type(value) in containers:
                    value = containers[type(value)](value)
            elif self.scheduler.racer:
                self._watch_reads(type(owner), field)
                self.touch(owner, field, True, frame)
            object.__setattr__(owner, field, value)

        def serial(owner):
            """A hash that puts a set in the same order in every run."""
            return self._serials.setdefault(id(owner), (len(self._serials), owner))[0]

        for cls in _plain_classes(modules):
            self._patch(cls, "__setattr__", write)
            self._patch(cls, "__hash__", serial)

    def _watch_reads(self, cls, field):
        """Reads are watched only once a field is seen to change, which spares all the others."""
        if (cls, field) in self._changing:
            return
        self._changing.add((cls, field))
        slot = getattr(cls, field, None)
        if hasattr(slot, "__set__"):
            get, put = slot.__get__, slot.__set__
        else:

            def get(owner):
                return vars(owner).get(field, slot)

            def put(owner, value):
                vars(owner)[field] = value

        def read(owner):
            if self.scheduler.racer:
                self.touch(owner, field, False, sys._getframe(1))
            return get(owner)

        self._patch(cls, field, property(read, put, getattr(slot, "__delete__", None)))

    def _watched(self, kind):
        def watched(method, writes):
            def call(container, *args):
                if self.scheduler.racer:
                    self.touch(container, None, writes, sys._getframe(1))
                return method(container, *args)

            return call

        methods = {
            name: watched(getattr(kind, name), name in WRITES.split())
            for name in f"{READS} {WRITES}".split()
            if hasattr(kind, name)
        }
        return type(kind.__name__, (kind,), methods)


def _plain_classes(modules):
    """Those with no base from elsewhere, and no comparison by value."""
    names = {module.__name__ for module in modules}
    return {
        cls
        for module in modules
        for cls in vars(module).values()
        if isinstance(cls, type)
        and cls.__module__ in names
        and cls.__eq__ is object.__eq__
        and all(base.__module__ in names or base in (object, Generic, ABC) for base in cls.__mro__)
    }
