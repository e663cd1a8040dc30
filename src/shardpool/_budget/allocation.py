"""Who should hold how many places? One rule, for the processes of a host and the pools of each.

Everyone works it out from the same figures, so nobody has to give orders.
"""

from collections.abc import Sequence

from .._state.limiter import Claim

SHORTEST_TURN, LONGEST_TURN = 0.02, 0.35
"""Seconds for which one may keep its only place while others have none."""

ROUND = 0.8
"""Seconds in which, as far as those bounds allow, everyone gets a turn."""


def turn(limit: int, claims: Sequence[Claim]) -> float:
    starving = sum(claim.need > claim.kept == 0 for claim in claims)
    return min(max(ROUND * limit / max(starving, 1), SHORTEST_TURN), LONGEST_TURN)


def allocate(limit: int, claims: Sequence[Claim], moment: float) -> list[int]:
    """Each claim's target, reached from what it has by as few moves as will make it fair.

    The poorest is served first: from free places, then from those that nobody needs, then from
    whoever has two more, and last, if it has none, from whoever has had its turn.
    """
    targets = [claim.kept for claim in claims]
    takers = {i for i, claim in enumerate(claims) if claim.need > claim.kept}
    donors = {i for i, claim in enumerate(claims) if claim.kept and not claim.stuck}
    turns_began = moment - turn(limit, claims)

    def spareness(i: int) -> tuple[bool, int, bool, float]:
        return targets[i] > claims[i].need, targets[i], claims[i].resting, -claims[i].since

    def give(i: int) -> None:
        targets[i] -= 1
        takers.discard(i)
        if not targets[i]:
            donors.remove(i)

    free = limit - sum(targets)
    while free < 0 and donors:  # the limit has been lowered
        give(max(donors, key=spareness))
        free += 1
    while takers and free >= 0:
        taker = min(takers, key=lambda i: (targets[i], claims[i].since))
        if free:
            free -= 1
        elif (donor := max(donors - {taker}, key=spareness, default=None)) is None:
            break
        else:
            unneeded, has, resting, _ = spareness(donor)
            has_had_turn = resting or claims[donor].since <= turns_began
            if not (unneeded or has >= targets[taker] + 2 or (has_had_turn and not targets[taker])):
                break
            give(donor)
        targets[taker] += 1
        donors.discard(taker)
        if targets[taker] >= claims[taker].need:
            takers.remove(taker)
    return targets


def own_target(limit: int, claims: Sequence[Claim], index: int, moment: float) -> int:
    """Others do not count on one that is stuck, but it still owes what it would have given."""
    mine = claims[index]._replace(stuck=False)
    return allocate(limit, [*claims[:index], mine, *claims[index + 1 :]], moment)[index]
