"""Each feature of replay beside each other one. The manual's table says what to expect of the simulator."""

import itertools
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import devabs

pytestmark = [pytest.mark.devabs(capability="capture"), pytest.mark.usefixtures("unpadded")]

WIDTH, CACHE, MOST_ROWS = 16, 64, 12
# After the first four, each size that is new is followed by enough repeats to be speculated.
ROWS = {"fixed": [4] * 15, "varying": [12, 11, 10, 9, *[5] * 4, *[7] * 4, *[3] * 3]}


class Program(nn.Module):
    def __init__(self, kind, is_random, side):
        super().__init__()
        self.kind, self.is_random, self.side = kind, is_random, side
        self.left, self.right = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    def hidden(self, x):
        if self.side is None:
            left, right = self.left(x), self.right(x).tanh()
        else:
            self.side.wait_stream(home := devabs.current_stream())
            with self.side:
                right = self.right(x).tanh()
            left = self.left(x)
            home.wait_stream(self.side)
        # The numbers are not eager's, so they leave the other results as they are.
        noise = [torch.rand_like(right)] if self.is_random else []
        return left + (right * (noise[0] < 2) if noise else right), noise

    def forward(self, x, *state):
        hidden, noise = self.hidden(x)
        if self.kind == "writes":
            state[0].add_(hidden)
        elif self.kind == "decode":
            (cache, position), query = state, hidden[:, None, None]
            cache.index_copy_(2, position, query)
            return F.scaled_dot_product_attention(query, cache, cache).sum((1, 2)), noise
        elif self.kind == "step":
            self.optimizer.zero_grad()
            (loss := hidden.square().mean()).backward()
            self.optimizer.step()
            return loss.detach(), noise
        return hidden.relu(), noise

    def state(self, rows, place):
        if self.kind == "decode":
            return torch.zeros(rows, 1, CACHE, WIDTH, device=place), torch.zeros(1, dtype=torch.long, device=place)
        return (torch.zeros(rows, WIDTH, device=place),) * (self.kind == "writes")


def cells():
    page = (Path(__file__).parents[2] / "docs/compile.md").read_text("utf-8")
    header, _, *rows = re.search(r"^\| sizes \| graph \|.*?\n\n", page, re.M | re.S)[0].strip().splitlines()
    uses = [text.strip() for text in header.split("|")[3:-1]]
    for sizes, kind, *outcomes in ([text.strip() for text in row.split("|")[1:-1]] for row in rows):
        for use, outcome in zip(uses, outcomes, strict=True):
            if outcome:
                yield pytest.param(sizes, kind, use, outcome, id=f"{sizes}-{kind}-{use}")


def run(sizes, kind, use, place, prepare):
    """Return all that the calls give and leave, their random numbers, and the counters after each."""
    torch.manual_seed(0)
    program = Program(
        kind, "random" in use or "both" in use, devabs.Stream() if "streams" in use or "both" in use else None
    )
    states = {rows: program.to(place).state(rows, place) for rows in ROWS[sizes]}
    fast, results, draws, counters = prepare(program), [], [], []
    generator = torch.Generator().manual_seed(1)
    with torch.set_grad_enabled(kind == "step"):
        for call, rows in enumerate(ROWS[sizes]):
            if kind == "decode":
                states[rows][1].fill_(call)
            result, noise = fast(torch.randn(rows, WIDTH, generator=generator).to(place), *states[rows])
            results.append(result)
            draws += [tuple(each[0].tolist()) for each in noise]
            counters += [devabs.stats(fast)] if fast is not program else []
    return (results, states, program.state_dict()), draws, counters


def outcome_of(counters):
    first, last, calls = counters[3], counters[-1], len(counters) - 4
    assert last.replays > first.replays, last
    if last.captures > first.captures:
        return "each size"
    assert all(later.replays > earlier.replays for earlier, later in itertools.pairwise(counters[3:])), last
    if last.replays - first.replays > calls or any(note.kind in ("graph break", "eager op") for note in last.fallbacks):
        return "pieces"
    assert last.replays - first.replays == calls, last
    return "speculated" if last.right_guesses else "replayed"


@pytest.mark.parametrize(("sizes", "kind", "use", "outcome"), list(cells()))
def test_a_combination_is_right_and_replays(sizes, kind, use, outcome, devabs_device, place, through_a_file):
    def exported(program):
        example = torch.zeros(ROWS[sizes][0], WIDTH, device=place), *program.state(ROWS[sizes][0], place)
        rows = {0: torch.export.Dim("rows", min=2, max=MOST_ROWS)}
        shapes = ((rows, rows, None)[: len(example)],) if sizes == "varying" else None
        return through_a_file(lambda *args: program(*args), *example, dynamic_shapes=shapes)

    got, draws, counters = run(sizes, kind, use, place, exported if "export" in use else devabs.compile)
    want, eagers_draws, _ = run(sizes, kind, use, place, lambda program: program)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert len(set(draws)) == len(eagers_draws)
    assert outcome_of(counters) == outcome or devabs_device.type != "sim", counters[-1]
