"""The Python ring. In a thread's script, `+` is a push, `-` a pop and `x` a cancelled push."""

from dataclasses import dataclass
from functools import partial
from itertools import count, permutations

import pytest

from shardpool._engine import Ring

from .scheduler import Stage

pytestmark = [
    pytest.mark.interleaving,
    pytest.mark.timeout(0),
]  # each run has a watchdog, and a deep search takes long


@dataclass(eq=False)
class Call:
    """One operation. A push is its own item."""

    kind: str
    began: int
    ended: int = 0
    succeeded: bool = False
    popped_by: "Call | None" = None


class History:
    """A ring, and every call made on it."""

    def __init__(self, capacity):
        self.capacity = capacity
        self.ring = Ring(capacity)
        self.calls = []
        self._ticks = count(1)

    def play(self, script):
        for kind in script:
            self._call(kind)

    def _call(self, kind):
        call = Call(kind, next(self._ticks))
        self.calls.append(call)
        if kind == "-":
            if (item := self.ring.pop()) is not None:
                assert item.popped_by is None, "an item came out twice"
                item.popped_by, call.succeeded = call, True
        elif (slot := self.ring.reserve()) is not None:
            call.succeeded = True
            if kind == "+":
                self.ring.publish(slot, call)
            else:
                self.ring.cancel(slot)
        call.ended = next(self._ticks)

    def judge(self):
        pushes = [call for call in self.calls if call.kind == "+" and call.succeeded]
        left = sum(push.popped_by is None for push in pushes)
        assert self.ring.count() == left, "the count is wrong at rest"
        self.play("-" * (left + 1))
        assert all(push.popped_by for push in pushes), "an item was lost"
        for first, second in permutations(pushes, 2):
            overtook = first.ended < second.began and second.popped_by.ended < first.popped_by.began
            assert not overtook, "items came out of order"
        for call in self.calls:
            if not call.succeeded:
                self._judge_refusal(call, pushes)
        slots = [self.ring.reserve() for _ in range(self.capacity + 1)]
        assert slots.pop() is None, "the ring has grown"
        assert set(slots) == set(range(self.capacity)), "a slot was lost or doubled"

    def _judge_refusal(self, call, pushes):
        if call.kind == "-":
            there = [p for p in pushes if p.ended < call.began and call.ended < p.popped_by.began]
            assert not there, "a pop missed an item that was there throughout"
        else:
            holders = [
                other
                for other in self.calls
                if other.succeeded and other.kind != "-"
                if other.began < call.ended and call.began < (other.popped_by or other).ended
            ]
            assert len(holders) >= self.capacity, "a push was refused though there was room"


def race(scheduler, capacity, before, scripts):
    history = History(capacity)
    history.play(before)

    def racer(script):
        scheduler.until(Stage.RACE)
        history.play(script)

    def judge():
        scheduler.until(Stage.EXIT)  # by when a frozen thread has finished too
        history.judge()

    for number, script in enumerate(scripts.split()):
        scheduler.spawn(f"thread {number} ({script})", partial(racer, script))
    scheduler.spawn("judge", judge)


@pytest.mark.parametrize(
    ("capacity", "before", "scripts", "preemptions"),
    [
        pytest.param(1, "", "+- +-", 3, id="capacity 1"),
        pytest.param(1, "+", "- -+-+", 3, id="capacity 1, a pop is lapped"),
        pytest.param(1, "", "+ +-+-", 3, id="capacity 1, a push is lapped"),
        pytest.param(1, "", "+ x+ -", 2, id="capacity 1, three threads"),
        pytest.param(2, "", "++ --", 3, id="producer and consumer"),
        pytest.param(2, "+-", "++ +-", 2, id="two producers across the wrap"),
        pytest.param(2, "+-++", "-- -+", 2, id="two consumers across the wrap"),
        pytest.param(2, "", "+ +-+-+-", 2, id="a push is lapped"),
        pytest.param(3, "+-+-+", "+ + -", 2, id="three threads across the wrap"),
    ],
)
def test_nothing_is_lost_doubled_or_reordered(explore, capacity, before, scripts, preemptions):
    explore(lambda scheduler: race(scheduler, capacity, before, scripts), preemptions=preemptions)


@pytest.mark.parametrize(
    ("capacity", "scripts", "preemptions"),
    [
        pytest.param(1, "+-x +-+-", 1, id="capacity 1"),
        pytest.param(2, "+-x +-+-+-", 1, id="capacity 2"),
        pytest.param(3, "+- +- x", 2, id="three threads"),
    ],
)
def test_a_thread_paused_at_any_step_holds_up_no_other(explore, capacity, scripts, preemptions):
    """The scheduler fails a run in which the others block or spin. The judge bounds refusals."""

    def scenario(scheduler):
        scheduler.freezes = True
        race(scheduler, capacity, "+-", scripts)

    explore(scenario, preemptions=preemptions)
