"""Merges independent launches, or a launch and one that only it holds up."""

import heapq
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace

from devabs.ir.program import Launch, Program
from devabs.ir.statements import Statement
from devabs.passes.dependences import dependences


def depths_of(needed: Sequence[set[int]]) -> list[int]:
    depths: list[int] = []
    for needs in needed:
        depths.append(1 + max((depths[need] for need in needs), default=0))
    return depths


def by_depth(program: Program, among: Iterable[int]) -> list[list[int]]:
    """Sort launches by their longest chain of dependences. Any of one depth can merge, and no cycle comes of it."""
    depths = depths_of(dependences(program))
    found: dict[int, list[int]] = defaultdict(list)
    for index in among:
        found[depths[index]].append(index)
    return list(found.values())


def held_up_by(program: Program, among: Container[int]) -> dict[int, list[int]]:
    """For each of these launches, return the followers whose other needs are all less deep.

    They can merge at its depth.
    """
    needed = dependences(program)
    depths, found = depths_of(needed), defaultdict[int, list[int]](list)
    for index, needs in enumerate(needed):
        deepest = [need for need in needs if depths[need] == depths[index] - 1]
        if len(deepest) == 1 and deepest[0] in among:
            found[deepest[0]].append(index)
    return found


def combined(members: Sequence[Launch], name: str, code: Statement) -> Launch:
    """Return one launch that touches all that its members do, which define nothing."""
    reads, writes = (tuple(each for member in members for each in member.touched[side]) for side in (0, 1))
    return Launch(
        name=name,
        code=(code,),
        reads=tuple(region for member in members for region in member.reads),
        writes=tuple(region for member in members for region in member.writes),
        uses=frozenset().union(*(member.uses for member in members)),
        cannot_fault=all(member.cannot_fault for member in members),
        touched=(reads, writes),
        origins=tuple(dict.fromkeys(origin for member in members for origin in member.origins)),
    )


def merge(program: Program, groups: Mapping[tuple[int, ...], Launch]) -> Program:
    """Put a launch in the place of each group, and move no more than that takes."""
    leader = {member: min(group) for group in groups for member in group}
    launches = dict(enumerate(program.launches)) | {min(group): launch for group, launch in groups.items()}
    waiting: dict[int, set[int]] = defaultdict(set)
    followers: dict[int, set[int]] = defaultdict(set)
    for index, needs in enumerate(dependences(program)):
        node = leader.get(index, index)
        waiting[node] |= {leader.get(need, need) for need in needs} - {node}
        for need in waiting[node]:
            followers[need].add(node)
    ready, order = sorted(node for node, needs in waiting.items() if not needs), []
    while ready:
        order.append(node := heapq.heappop(ready))
        for follower in followers[node]:
            waiting[follower].remove(node)
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    assert len(order) == len(waiting), "the groups depend on each other"
    return replace(program, launches=tuple(launches[node] for node in order))
