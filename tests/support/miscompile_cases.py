"""Ordinary programs, each of a kind that a public bug report says a compiler got wrong."""

import contextlib
import copy
import functools

import torch
import torch.nn.functional as F
from cases import CALLS, ROWS, WIDTH, batches, copies, exported, like_eager, noise
from torch import nn
from torch.utils.checkpoint import checkpoint


@like_eager
def beams_are_reordered_after_a_cache_write(A, device, compile):
    """A step stores its keys and then gives each beam its parent's cache, with no row read after it was replaced."""
    cache = torch.zeros(ROWS, CALLS, WIDTH, device=device)

    def step(key, position, parents):
        cache.index_copy_(1, position, key[:, None])
        cache.copy_(cache.index_select(0, parents))

    fast = compile(step, fullgraph=True)
    for position, key in enumerate(batches(device)):
        fast(key, torch.tensor([position], device=device), torch.randint(ROWS, (ROWS,)).to(device))
        yield cache.clone()


@like_eager
def snapshot_of_a_written_buffer_stays_apart(A, device, compile):
    """A clone that is returned after a write to part of a buffer does not follow that buffer's later writes."""
    memory = noise(device)

    def remember(slot, row):
        memory[slot] = row
        return memory.clone()

    fast = compile(remember, fullgraph=True)
    for step in range(CALLS):
        yield fast(torch.tensor([step % ROWS], device=device), noise(device, 1, WIDTH))


@like_eager
def attention_works_along_other_axes(A, device, compile):
    """Attention keeps its own axes where one permute transposes its keys, and where its softmax is over the queries."""

    def keys_permuted_once(q, k, v):
        return (q.transpose(1, 2) @ k.permute(0, 2, 3, 1) * 0.3).softmax(-1) @ v.transpose(1, 2)

    def queries_compete(q, k, v):
        return (q @ k.transpose(-2, -1) * 0.3).softmax(-2) @ v

    for fn in (keys_permuted_once, queries_compete):
        fast = compile(fn, fullgraph=True)
        yield [fast(*(noise(device, 2, 4, 4, WIDTH) for _ in range(3))) for _ in range(CALLS)]


@like_eager
def length_is_rounded_to_tens(A, device, compile):
    """A varying length that is rounded to the nearest ten gives the number that Python gives."""
    fast = compile(lambda x: x.sum(0) / round(len(x), -1))
    for length in (12, 17, 23, 38, 17, 41):
        yield fast(noise(device, length, WIDTH))


@like_eager
def nodes_are_centred_within_their_graph(A, device, compile):
    """Sums by graph are complete before they are gathered back to the nodes, also in a batch of one graph."""

    def centred(x, owner, graphs):
        sums = x.new_zeros(graphs, WIDTH).index_add_(0, owner, x)
        return x - sums[owner] / len(x)

    fast = compile(centred, fullgraph=True)
    for nodes, graphs in ((300, 1), (300, 1), (300, 1), (40, 3), (70, 1), (55, 2), (90, 1)):
        yield fast(noise(device, nodes, WIDTH), torch.randint(graphs, (nodes,)).to(device), graphs)


@like_eager
def head_that_the_loss_skips_is_not_decayed(A, device, compile):
    """A head whose output is not in this step's loss gets no gradient, so the optimizer leaves it alone."""
    heads = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2)).to(device)
    optimizer = torch.optim.AdamW(heads.parameters(), lr=0.05, weight_decay=0.2)
    fast = compile(lambda x: [head(x).tanh() for head in heads], fullgraph=True)
    for step, x in enumerate(batches(device)):
        optimizer.zero_grad()
        F.mse_loss(fast(x)[step % 2], x).backward()
        optimizer.step()
        yield copies(heads.parameters())


class RoundedThrough(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, upstream):
        return upstream


@like_eager
def straight_through_rounding_under_func_grad(A, device, compile):
    """``torch.func.grad`` uses the backward that a custom function defines, and not its forward's derivative."""
    fast = compile(torch.func.grad(lambda w, x: (x @ RoundedThrough.apply(w)).square().mean()))
    for x in batches(device):
        yield fast(noise(device, WIDTH, WIDTH), x)


@like_eager
def running_centre_is_updated_after_its_use(A, device, compile):
    """A backward uses the running mean that its forward subtracted, and not the one that the forward left."""
    gain, centre = nn.Parameter(noise(device, WIDTH)), torch.zeros(WIDTH, device=device)

    def normalized(x):
        y = (x - centre) * gain
        with torch.no_grad():
            centre.lerp_(x.mean(0), 0.5)
        return y

    fast = compile(normalized, fullgraph=True)
    for x in batches(device):
        yield torch.autograd.grad(fast(x), gain, noise(device)), centre.clone()


@like_eager
def target_network_lags_by_one_step(A, device, compile):
    """A target that a whole step copies from the weights just before their update holds them as they were."""
    online, target = (nn.Linear(WIDTH, WIDTH).to(device) for _ in range(2))
    optimizer = torch.optim.SGD(online.parameters(), lr=0.1)

    def step(x, following):
        optimizer.zero_grad()
        F.mse_loss(online(x), x + target(following).detach()).backward()
        with torch.no_grad():
            for lagging, weight in zip(target.parameters(), online.parameters()):
                lagging.copy_(weight)
        optimizer.step()

    target.requires_grad_(False)
    fast = compile(step)
    for x in batches(device):
        fast(x, noise(device))
        yield copies([*online.parameters(), *target.parameters()])


@like_eager
def whole_step_unfreezes_and_rolls_back(A, device, compile):
    """A whole step follows a layer that is unfrozen, a decay that changes, and a checkpoint that is loaded."""
    first, last = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
    model = nn.Sequential(first, nn.Tanh(), last).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.1)
    first.requires_grad_(False)

    def step(x):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), x)
        loss.backward()
        optimizer.step()
        return loss.detach()

    fast = compile(step)
    for number, x in enumerate(batches(device, 14)):
        if number == 3:
            saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        if number == 4:
            first.requires_grad_(True)
        if number == 8:
            optimizer.param_groups[0]["weight_decay"] = 0.5
        if number == 10:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        yield fast(x), copies(model.parameters())


def or_refused(case):
    """For a program whose eager result may be out of reach: an error of devabs's own will do."""

    @functools.wraps(case)
    def lenient(A, device, compile):
        with contextlib.suppress(getattr(A, "DevabsError", ())):
            case(A, device, compile)

    return lenient


@or_refused
@like_eager
def hook_scales_the_gradient_of_a_returned_activation(A, device, compile):
    """A hook on a returned activation acts on the gradient that reaches it from the loss returned beside it."""
    first, second = (nn.Linear(WIDTH, WIDTH).to(device) for _ in range(2))

    def forward(x):
        hidden = first(x).tanh()
        return second(hidden).square().mean(), hidden

    fast = compile(forward, fullgraph=True)
    for x in batches(device):
        loss, hidden = fast(x)
        hidden.register_hook(lambda gradient: None if gradient is None else gradient * 0.1)
        yield torch.autograd.grad(loss, first.weight)


@like_eager
def padded_prompts_run_past_a_sliding_window(A, device, compile):
    """Prompts that are padded on the left decode past a static sliding window, twice, with the same scores."""
    from transformers import MistralConfig, MistralForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = MistralConfig(vocab_size=32, num_hidden_layers=1, sliding_window=6, initializer_range=0.3, **sizes)
    model = MistralForCausalLM(config).to(device).eval()
    plain, fast = model.forward, compile(model.forward)

    @functools.wraps(plain)
    def forward(**given):
        return (fast if given["input_ids"].shape[1] == 1 else plain)(**given)

    model.forward = forward
    settings = {"cache_implementation": "static", "disable_compile": True, "output_logits": True, "pad_token_id": 0}
    mask = torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]], device=device)
    for _ in range(2):
        prompts = torch.randint(3, 32, (2, 4)).to(device) * mask
        yield model.generate(
            prompts, attention_mask=mask, max_new_tokens=8, eos_token_id=None, return_dict_in_generate=True, **settings
        ).logits


@like_eager
def exported_counter_goes_on_counting(A, device, compile):
    """A model that is exported for any batch keeps adding to its one-element count and its running sum."""
    seen, total = torch.ones(1, device=device), torch.zeros(WIDTH, device=device)

    def centred(x):
        seen.add_(len(x))
        total.add_(x.sum(0))
        return x - total / seen

    fast = exported(compile, centred, noise(device), dynamic_shapes=({0: torch.export.Dim("rows", min=1, max=64)},))
    for rows in (4, 4, 9, 1, 33, 2, 9):
        yield fast(noise(device, rows, WIDTH))


@like_eager
def scores_are_halved_by_a_whole_number(A, device, compile):
    """Attention that is written out, with gradients, divides its scores by an int."""
    fast = compile(lambda q, k, v: (q @ k.transpose(-2, -1) / 2).softmax(-1) @ v, fullgraph=True)
    for _ in range(CALLS):
        given = [noise(device, 2, 2, ROWS, WIDTH).requires_grad_() for _ in range(3)]
        yield torch.autograd.grad(fast(*given).square().sum(), given)


@like_eager
def export_returns_half_its_rows(A, device, compile):
    """A function for any number of rows returns a Python float that follows from that number."""
    rows = torch.export.Dim("rows", min=2, max=9)
    fast = exported(compile, lambda x: (x + 1, len(x) / 2), noise(device), dynamic_shapes=({0: rows},))
    yield fast(noise(device, 7, WIDTH))


@like_eager
def two_buffers_are_swapped(A, device, compile):
    """The copy that holds one buffer while it is overwritten is kept."""
    front, back = noise(device), noise(device)

    def swap(x):
        held = front.clone()
        front.copy_(back + x)
        back.copy_(held)

    fast = compile(swap, fullgraph=True)
    for x in batches(device):
        fast(x)
        yield copies([front, back])


@like_eager
def accumulator_is_emptied_after_it_is_read(A, device, compile):
    """A result that is built from a buffer does not lie where ``zero_`` then wipes it."""
    sums = torch.zeros(ROWS, WIDTH, device=device)

    def flush(slot, row):
        total = sums.index_put((slot,), row, accumulate=True)
        sums.zero_()
        return total

    fast = compile(flush, fullgraph=True)
    for step in range(CALLS):
        sums.add_(1)
        yield fast(torch.tensor([step % ROWS], device=device), noise(device, 1, WIDTH)), sums.clone()


@like_eager
def idle_dropout_returns_its_input(A, device, compile):
    """A write to the result of a dropout that is off is a write to its input."""
    for dropout in (nn.Dropout(0.5).eval(), nn.Dropout(0.0), nn.Dropout1d(0.5).eval()):
        fast = compile(lambda x, dropout: (dropout(x).add_(1), x * 2), fullgraph=True)
        for x in batches(device, 3):
            yield fast(x, dropout), x


@like_eager
def positions_are_counted_in_a_given_dtype(A, device, compile):
    """A running sum of ones keeps the dtype that it is asked for."""
    fast = compile(lambda x: torch.ones_like(x, dtype=torch.int64).cumsum(1, dtype=torch.float64) / 3, fullgraph=True)
    yield from map(fast, batches(device))


@like_eager
def sum_after_a_product_keeps_its_alpha(A, device, compile):
    weight = noise(device, WIDTH, WIDTH)
    fast = compile(lambda x: (torch.add(x @ weight, x, alpha=3), torch.add(x, x.sin() @ weight, alpha=-2)))
    yield from map(fast, batches(device))


@like_eager
def rows_are_repeated_and_flipped(A, device, compile):
    """The index of each row stays inside the input, at any number of rows."""
    fast = compile(lambda x: x.repeat(3, 1).flip(0)[1:] + 1, fullgraph=True, dynamic=True)
    for rows in (3, 5, 2, 7):
        yield fast(noise(device, rows, WIDTH))


@like_eager
def length_is_rounded_at_a_tie(A, device, compile):
    """A tie goes to the even neighbour, as in Python."""
    fast = compile(lambda x: x.sum(0) + round(len(x), -1), dynamic=True)
    for length in (15, 25, 35, 45, 4):
        yield fast(noise(device, length, WIDTH))


@like_eager
def unused_result_has_an_infinite_slope(A, device, compile):
    """A result that the loss leaves out adds nothing to the gradient, not even zero times infinity."""
    weight = nn.Parameter(noise(device, WIDTH))
    fast = compile(lambda x: ((x * weight).tanh(), (x * weight).square().sqrt()), fullgraph=True)
    for rows in (4, 4, 4, 4, 5, 7, 5):
        (x := noise(device, rows, WIDTH))[0] = 0
        yield torch.autograd.grad(fast(x)[0].sum(), weight)


@like_eager
def model_checkpoints_a_batch_norm(A, device, compile):
    """Eager updates the statistics again when the backward recomputes the block."""
    block = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh()).to(device)
    fast = compile(lambda x: checkpoint(block, x.sin(), use_reentrant=False) * 2)
    for x in batches(device):
        yield torch.autograd.grad(fast(x).square().sum(), block[0].weight), copies(block.buffers())


@like_eager
def rows_are_added_to_a_copy_of_themselves(A, device, compile):
    """Each row that is added has the value from before the first addition."""

    def spread(x, owners):
        y = x.sin()
        return y.index_add_(0, owners, y.clone()), x.index_add_(0, owners, x.clone()) + 1

    fast = compile(spread, fullgraph=True)
    for x in batches(device):
        yield fast(x, torch.randint(ROWS, (ROWS,)).to(device))


@like_eager
def filters_are_wider_than_their_image(A, device, compile):
    """An image of one pixel or one channel does not show its layout, from which cuDNN takes the gradient's."""
    layers = nn.Conv2d(64, 128, 3), nn.AdaptiveAvgPool2d(1), nn.Conv2d(128, 128, 3, padding=1), nn.Conv2d(128, 1, 1)
    model = nn.Sequential(*layers, nn.ConvTranspose2d(1, 4, 3), nn.ConvTranspose2d(4, 2, 3)).to(device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for layout in (torch.contiguous_format, torch.channels_last):
            fast = compile(model.to(memory_format=layout))
            for _ in range(3):
                yield torch.autograd.grad(fast(noise(device, 2, 64, 4, 4)).square().sum(), list(model.parameters()))
