"""Training programs whose whole step, or its forward and backward, is compiled as one function."""

import torch
import torch.nn.functional as F
from cases import CALLS, ROWS, WIDTH, batches, copies, like_eager, noise, raises
from torch import nn
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR, OneCycleLR
from torch.utils.checkpoint import checkpoint


def labels(device, is_bad=False):
    found = torch.randint(WIDTH, (ROWS,))
    found[0] += WIDTH * is_bad
    return found.to(device)


def linear(device):
    return nn.Linear(WIDTH, WIDTH).to(device)


def pooling_network(device):
    return nn.Sequential(nn.Conv2d(2, 2, 3), nn.MaxPool2d(2), nn.Flatten()).to(device)


def step_of(model, optimizer):
    def step(x):
        optimizer.zero_grad()
        loss = model(x).tanh().square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def survives_a_bad_index(device):
    """On a GPU it is an assertion that ends the context, so programs there give none."""
    return torch.device(device).type == "cpu"


@like_eager
def classifier_step_skips_a_bad_loss(A, device, compile):
    """A convolutional classifier's step updates its weights only if the loss is finite."""
    model = pooling_network(device)
    optimizer = SGD(model.parameters(), lr=0.1)

    @compile
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        if loss.isfinite():
            optimizer.step()
        return loss.detach()

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for _ in range(CALLS):
            yield step(noise(device, ROWS, 2, 6, 6), labels(device))


@like_eager
def backward_beside_a_median(A, device, compile):
    """One function runs a classifier's forward and backward, and also returns the median logit."""
    model = linear(device)

    @compile
    def gradient(x, y):
        logits = model(x)
        F.cross_entropy(logits, y).backward()
        return F.cross_entropy(logits, y).detach(), logits.detach().median()

    for x in batches(device):
        model.zero_grad()
        yield gradient(x, labels(device)), model.weight.grad


@like_eager
def rate_is_noted_before_the_scheduler_steps(A, device, compile):
    """A step returns the rate that it has used and its number, both read before its scheduler steps."""
    optimizer = SGD((model := linear(device)).parameters(), lr=0.1)
    scheduler, update = ExponentialLR(optimizer, 0.5), step_of(model, optimizer)

    @compile
    def step(x):
        loss = update(x)
        rate, number = optimizer.param_groups[0]["lr"], scheduler.last_epoch
        scheduler.step()
        return loss, rate, number

    yield from map(step, batches(device))


@like_eager
def rate_has_a_floor(A, device, compile):
    """After its scheduler, a step bounds the rate from below, through a name for the optimizer's groups."""
    optimizer = SGD((model := linear(device)).parameters(), lr=0.1)
    scheduler, update, groups = ExponentialLR(optimizer, 0.5), step_of(model, optimizer), optimizer.param_groups

    @compile
    def step(x):
        update(x)
        scheduler.step()
        for group in groups:
            group["lr"] = max(group["lr"], 0.01)

    for x in batches(device):
        step(x)
        yield groups[0]["lr"], copies(model.parameters())


@like_eager
def scheduler_anneals_a_buffer(A, device, compile):
    """A scheduler also sets a temperature in a buffer, which the forward that follows it reads."""
    optimizer = SGD((model := linear(device)).parameters(), lr=0.1)
    model.register_buffer("temperature", torch.ones((), device=device))

    class Annealing(ExponentialLR):
        def step(self):
            super().step()
            model.temperature.fill_(1.0 + self.last_epoch)

    scheduler, update = Annealing(optimizer, 0.9), step_of(lambda x: model(x) / model.temperature, optimizer)

    @compile
    def step(x):
        scheduler.step()
        return update(x)

    yield from map(step, batches(device, 8))


@like_eager
def schedule_follows_a_tensor_of_samples_seen(A, device, compile):
    """The rate is a function of a tensor that counts samples, which the step adds to after its scheduler."""
    optimizer, seen = SGD((model := linear(device)).parameters(), lr=0.1), torch.zeros((), device=device)
    scheduler, update = LambdaLR(optimizer, lambda _: 1 / (1 + seen.item())), step_of(model, optimizer)

    @compile
    def step(x):
        loss = update(x)
        scheduler.step()
        seen.add_(len(x))
        return loss

    yield from map(step, batches(device))


@like_eager
def tied_weight_is_listed_twice(A, device, compile):
    """An optimizer is given the parameters of two layers that share their weight."""
    first, second = linear(device), linear(device)
    second.weight = first.weight
    optimizer = SGD([*first.parameters(), *second.parameters()], lr=0.5, momentum=0.9, foreach=False)
    yield from map(compile(step_of(nn.Sequential(first, second), optimizer)), batches(device))


@like_eager
def momentum_is_masked_inside(A, device, compile):
    """A step masks Adam's first moment, which it holds by a name of its own, before it updates."""
    optimizer = Adam((model := linear(device)).parameters(), lr=0.1)
    (update := step_of(model, optimizer))(noise(device))
    moment, mask = optimizer.state[model.weight]["exp_avg"], noise(device, WIDTH, WIDTH) > 0

    @compile
    def step(x):
        moment.mul_(mask)
        return update(x)

    yield from map(step, batches(device))


@like_eager
def label_is_out_of_range_and_no_loss_is_returned(A, device, compile):
    """A step that returns nothing is given a label past the last class."""
    optimizer = SGD((model := linear(device)).parameters(), lr=0.1)

    @compile
    def step(x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    for number, x in enumerate(batches(device)):
        yield raises(step, x, labels(device, number == 4 and survives_a_bad_index(device)))
    yield copies(model.parameters())


@like_eager
def bad_batch_is_skipped_by_two_optimizers(A, device, compile):
    """The loop goes on after a lookup has raised, in a step with two optimizers and a scheduler between them."""
    table, model = nn.Embedding(WIDTH, WIDTH).to(device), linear(device)
    first, second = Adam(table.parameters(), lr=0.1), Adam(model.parameters(), lr=0.1)
    scheduler = ExponentialLR(first, 0.5)

    @compile
    def step(tokens):
        first.zero_grad()
        second.zero_grad()
        model(table(tokens)).tanh().square().mean().backward()
        first.step()
        scheduler.step()
        second.step()

    for number in range(CALLS):
        yield raises(step, labels(device, number == 3 and survives_a_bad_index(device)))
    yield copies(table.parameters()), first.state[table.weight]["step"], scheduler.last_epoch


@like_eager
def scheduler_runs_past_its_end(A, device, compile):
    """A one-cycle schedule raises after the update, and the caller then reads the gradients."""
    optimizer = SGD((model := linear(device)).parameters(), lr=0.1, momentum=0.9)
    scheduler, update = OneCycleLR(optimizer, 0.1, total_steps=5), step_of(model, optimizer)

    @compile
    def step(x):
        update(x)
        scheduler.step()

    for x in batches(device):
        yield raises(step, x), model.weight.grad is None


@like_eager
def anomaly_mode_finds_a_nan(A, device, compile):
    """After some good steps, one under ``detect_anomaly`` gets a NaN, and must raise before it updates."""
    step = compile(step_of(model := linear(device), SGD(model.parameters(), lr=0.1)))
    yield from map(step, batches(device))
    with torch.autograd.detect_anomaly():
        yield raises(step, noise(device) * float("nan")), bool(model.weight.isfinite().all())


@like_eager
def step_under_saved_tensor_hooks(A, device, compile):
    """A step is called under hooks that offload what is saved for the backward, and they are given something."""
    step, packed = compile(step_of(model := linear(device), SGD(model.parameters(), lr=0.1))), []

    def pack(tensor):
        packed.append(tensor.shape)
        return tensor.detach().cpu()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor.to(device)):
        yield from map(step, batches(device))
    yield bool(packed)


@like_eager
def gradients_are_wider_than_their_weights(A, device, compile):
    """Weights in bfloat16 ask for gradients in float32, where torch has ``grad_dtype``."""
    model = nn.Linear(WIDTH, WIDTH, bias=False).to(device, torch.bfloat16)
    if hasattr(model.weight, "grad_dtype"):
        model.weight.grad_dtype = torch.float32
    gradient = compile(lambda x: model(x).sum().backward())
    for _ in range(CALLS):
        gradient(torch.ones(ROWS, WIDTH, dtype=torch.bfloat16, device=device))
        yield model.weight.grad.clone()


@like_eager
def loss_is_returned_with_a_detached_twin(A, device, compile):
    """A step returns its loss, and the same loss detached for a log."""
    optimizer = SGD((model := linear(device)).parameters(), lr=0.1)

    @compile
    def step(x):
        optimizer.zero_grad()
        loss = model(x).tanh().square().mean()
        loss.backward()
        optimizer.step()
        return loss, loss.detach()

    for x in batches(device):
        loss, logged = step(x)
        yield loss.requires_grad, logged.requires_grad


@like_eager
def batch_norm_inside_a_checkpoint(A, device, compile):
    """A checkpointed block holds a batch norm, whose statistics are read after each step."""
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH, affine=False), nn.Tanh()).to(
        device
    )
    step = compile(step_of(lambda x: checkpoint(model, x, use_reentrant=False), SGD(model.parameters(), lr=0.1)))
    for x in batches(device):
        yield step(x), copies(model.buffers())


@like_eager
def scheduler_switches_on_weight_decay(A, device, compile):
    """A scheduler of the user's starts weight decay part of the way in, just before the update."""
    optimizer = SGD((model := linear(device)).parameters(), lr=0.1)

    class Decaying(ExponentialLR):
        def get_lr(self):
            self.optimizer.param_groups[0]["weight_decay"] = 0.5 * (self.last_epoch > 3)
            return super().get_lr()

    scheduler, update = Decaying(optimizer, 0.9), step_of(model, optimizer)
    yield from map(compile(lambda x: (scheduler.step(), update(x))[1]), batches(device))
    yield copies(model.parameters())


@like_eager
def count_of_steps_is_held_by_name(A, device, compile):
    """A step reads Adam's count through a name of its own, before and after the update."""
    optimizer = Adam((model := linear(device)).parameters(), lr=0.1)
    (update := step_of(model, optimizer))(noise(device))
    count = optimizer.state[model.weight]["step"]
    yield from map(compile(lambda x: (count + 0, update(x), count + 0)), batches(device))


@like_eager
def two_optimizers_come_to_share_their_state(A, device, compile):
    """After some steps, one optimizer loads the other's ``state_dict``, which copies none of its tensors."""
    models = linear(device), linear(device)
    optimizers = [Adam(model.parameters(), lr=0.1) for model in models]
    first, second = map(step_of, models, optimizers)
    step = compile(lambda x: (first(x), second(x)))
    for number, x in enumerate(batches(device, 2 * CALLS)):
        if number == CALLS:
            optimizers[1].load_state_dict(optimizers[0].state_dict())
        yield step(x), copies(optimizers[1].state[models[1].weight].values())


@like_eager
def lookup_fails_after_the_first_of_two_updates(A, device, compile):
    """What comes before the error has happened: statistics, an update and ``zero_grad``. What follows has not."""
    first = nn.Sequential(nn.BatchNorm1d(WIDTH), linear(device)).to(device)
    table, optimizer = nn.Embedding(WIDTH, WIDTH).to(device), SGD(first.parameters(), lr=0.1, momentum=0.9)
    one, other = step_of(first, optimizer), step_of(table, second := Adam(table.parameters(), lr=0.1))
    step = compile(lambda x, tokens: (one(x), other(tokens)))
    for number, x in enumerate(batches(device, 8)):
        yield raises(step, x, labels(device, number in (0, 5) and survives_a_bad_index(device)))
        yield copies([*first.state_dict().values(), table.weight, first[1].weight.grad]), table.weight.grad is None
        yield copies(second.state.get(table.weight, {}).values())


@like_eager
def step_fails_after_a_graph_break(A, device, compile):
    """What came before the break is done once, and so is what lies between it and the error."""
    table, visits, tries = nn.Embedding(WIDTH, WIDTH).to(device), [], 0
    update = step_of(table, SGD(table.parameters(), lr=0.1, momentum=0.9))

    @compile
    def step(tokens):
        nonlocal tries
        visits.append(1)
        torch._dynamo.graph_break()
        tries += 1
        return update(tokens)

    for number in range(CALLS):
        yield raises(step, labels(device, number == 4 and survives_a_bad_index(device))), len(visits), tries
        yield copies(table.parameters()), table.weight.grad is None


@like_eager
def pooling_network_trains_with_adagrad(A, device, compile):
    """The forward and backward are a graph that writes no input, and checks its labels."""
    optimizer = torch.optim.Adagrad((model := pooling_network(device)).parameters(), lr=0.1)

    @compile
    def step(x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for number in range(CALLS):
            yield raises(
                step, noise(device, ROWS, 2, 6, 6), labels(device, number == 4 and survives_a_bad_index(device))
            )
    yield copies(model.parameters())


@like_eager
def gradients_are_read_after_nesterov(A, device, compile):
    """torch's ``foreach`` update adds the momentum to ``.grad``, unless weight decay has made a copy of it."""
    for foreach, decay in ((True, 0), (True, 0.1), (None, 0)):
        model = linear(device)
        optimizer = SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True, foreach=foreach, weight_decay=decay)
        step = compile(step_of(model, optimizer))
        for x in batches(device, 4):
            yield step(x), model.weight.grad.clone()
