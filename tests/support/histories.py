"""A compiled model and its eager twin, driven through random histories. All that either shows must agree."""

import contextlib
import copy
import functools
import operator
import tempfile

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim import lr_scheduler

import devabs

WIDTH, LENGTH, WORDS = 8, 4, 10


class Scores(nn.Module):
    """Its backward reads two views of one product, and nothing else that the forward has made."""

    def __init__(self):
        super().__init__()
        self.layer, self.gains = nn.Linear(WIDTH, 2 * WIDTH), ([1], "gains")

    def forward(self, x, ids, scale, step):
        q, k = self.layer(x).chunk(2, -1)
        return q @ k.mT * self.gains[0][0], x.flatten(1)


class Mixed(Scores):
    """A lookup, a convolution, attention, a buffer that it writes, both numbers, and results that share memory."""

    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(WORDS, WIDTH), nn.Conv1d(LENGTH, LENGTH, 3, padding=1)
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x, ids, scale, step):
        q, k = self.layer(x + self.table(ids)).tanh()[:, None].chunk(2, -1)
        y = F.scaled_dot_product_attention(q, k, k)[:, 0] * scale + self.conv(x) * self.gains[0][0] + step
        y = F.leaky_relu(self.mean, scale) + y
        if self.training:
            self.mean.lerp_(x.detach().mean((0, 1)), 0.5)
        return y, y[:, 1:]


@contextlib.contextmanager
def setting(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


FLAGS = {
    "defaults": contextlib.nullcontext,
    "exact convolutions": lambda: setting(torch.backends.cudnn, "allow_tf32", False),
    "no cuDNN": lambda: setting(torch.backends.cudnn, "enabled", False),
    "plain attention": lambda: sdpa_kernel(SDPBackend.MATH),
}
HOOKS = {
    "after": lambda layer: layer.register_forward_hook(lambda module, args, y: y * 2),
    "before": lambda layer: layer.register_forward_pre_hook(lambda module, args: args[0] + 1),
    "gradient": lambda layer: layer.bias.register_hook(lambda gradient: gradient * 3),
}
often, seldom = functools.partial(st.integers, 1), st.sampled_from([False, False, True])


class Decaying(lr_scheduler.ExponentialLR):
    def get_lr(self):
        self.optimizer.param_groups[0]["weight_decay"] = 0.1 * (self.last_epoch % 4 == 3)
        return super().get_lr()


SCHEDULERS = {
    "none": lambda optimizer: None,
    "stock": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "with a lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 / (1 + epoch)),
    "with an end": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=6),
    "the user's": lambda optimizer: Decaying(optimizer, 0.9),
}


def take_a_step(model, optimizer, scheduler, held, *arguments):
    """``held`` is some of the optimizer's state, under a name of its own."""
    optimizer.zero_grad()
    (loss := model(*arguments)[0].square().mean()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for tensor in held:
        tensor.mul_(0.5)
    optimizer.step()
    if scheduler:
        scheduler.step()
    return [loss.detach(), *(tensor.sum() for tensor in held)]


def state_of(optimizer):
    return [optimizer.state.get(weight, {}).get("momentum_buffer") for weight in optimizer.param_groups[0]["params"]]


def settings_of(optimizer, scheduler):
    return optimizer.state_dict()["param_groups"], scheduler and scheduler.last_epoch


class History(RuleBasedStateMachine):
    models = (Scores, Mixed)
    replays = guessed_steps = 0

    def __init__(self):
        super().__init__()
        self.place, self.stream = devabs.current_device().torch_device, devabs.current_stream()
        self.rows, self.dtype, self.scale, self.step, self.flags, self.autocast = (
            2,
            torch.float32,
            0.5,
            2,
            "defaults",
            False,
        )
        self.kept, self.pending, self.hooks, self.loaded, self.fast = [], [], [], None, None
        self.limit = 1e-4 if self.place.type == "cpu" else 5e-3  # cuDNN uses TF32

    @initialize(data=st.data(), seed=st.integers(0, 99), steps=st.sampled_from([4, 0, 0]))
    def build(self, data, seed, steps):
        torch.manual_seed(seed)
        self.ours = data.draw(st.sampled_from(self.models))().to(self.place)
        self.twin, self.fast = copy.deepcopy(self.ours), devabs.compile(self.ours)
        self.fast_step, self.trained = devabs.compile(take_a_step), None
        self.renew_the_optimizer(reloads=False)
        self.take_whole_steps(steps, 0.01, in_eager=False, has_a_bad_index=False)

    def teardown(self):
        if self.fast is not None:
            History.guessed_steps += self.fast_step.stats().right_guesses
            History.replays += self.fast.stats().replays
            self.fast.release()

    def agree(self, got, want):
        for mine, right in zip(got, want, strict=True):
            assert (mine is None) == (right is None)
            if right is not None:
                assert (mine.shape, mine.dtype, mine.requires_grad) == (right.shape, right.dtype, right.requires_grad)
                assert (mine - right).double().norm() <= self.limit * (right.double().norm() + 1)

    def arguments(self):
        x = torch.randn(self.rows, LENGTH, WIDTH, dtype=self.dtype, device=self.place)
        return x, torch.randint(WORDS, (self.rows, LENGTH), device=self.place), self.scale, self.step

    def both(self):
        x, *rest = self.arguments()
        with FLAGS[self.flags](), torch.autocast(self.place.type, torch.bfloat16, self.autocast):
            pair = self.fast(x, *rest), self.twin(x.clone(), *rest)
        self.agree(*pair)
        self.kept = [*self.kept[-5:], [[y.detach() for y in results] for results in pair]]
        return pair

    def backward_of(self, pairs, retain=False):
        weights = [torch.randn_like(ours[0]) for ours, _ in pairs]
        for side in (0, 1):
            sum((pair[side][0] * weight).sum() for pair, weight in zip(pairs, weights)).backward(retain_graph=retain)
        self.agree(*([weight.grad for weight in model.parameters()] for model in (self.ours, self.twin)))

    @rule(calls=often(4), mode=st.sampled_from([torch.no_grad, torch.inference_mode]))
    def infer(self, calls, mode):
        with mode():
            for _ in range(calls):
                self.both()

    @rule(steps=often(4), forwards=often(3))
    def train(self, steps, forwards):
        for _ in range(steps):
            self.backward_of([self.both() for _ in range(forwards)])

    @rule(steps=often(5), rate=st.sampled_from([0.01, 0.003]), in_eager=seldom, has_a_bad_index=seldom)
    def take_whole_steps(self, steps, rate, in_eager, has_a_bad_index):
        """An optimizer keeps the weights that it was given, whatever has happened to the model since."""
        self.pending.clear()
        for _, optimizer, *_ in self.trained:
            optimizer.param_groups[0]["lr"] = rate
        for number in range(steps):
            arguments, results, errors = self.arguments(), [], []
            if has_a_bad_index and number == steps // 2 and self.place.type == "cpu" and not self.hooks:
                arguments[1][0, 0] = WORDS
            for step, trained in zip((take_a_step if in_eager else self.fast_step, take_a_step), self.trained):
                try:
                    with FLAGS[self.flags]():
                        results.append(step(*trained, *arguments))
                except (IndexError, ValueError) as error:
                    results.append([]), errors.append(str(error))
            assert len(errors) != 1 and len(set(errors)) < 2, errors
            gradients = [[weight.grad for weight in model.parameters()] for model in (self.ours, self.twin)]
            self.agree(*results), self.agree(*gradients), self.agree(*(state_of(each[1]) for each in self.trained))
            self.agree(self.ours.parameters(), self.twin.parameters())
            assert operator.eq(*(settings_of(*each[1:3]) for each in self.trained))
            self.kept = [*self.kept[-5:], results] if not errors else self.kept

    @rule(reloads=st.booleans(), schedule=st.sampled_from(["none", *SCHEDULERS]))
    def renew_the_optimizer(self, reloads, schedule="none"):
        old, self.trained = self.trained, []
        for side, model in enumerate((self.ours, self.twin)):
            optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
            if reloads:
                optimizer.load_state_dict(copy.deepcopy(old[1 - side][1].state_dict()))
            self.trained.append((model, optimizer, SCHEDULERS[schedule](optimizer), []))

    @rule()
    def hold_or_drop_some_state(self):
        for _, optimizer, _, held in self.trained:
            held[:] = [] if held else [tensor for tensor in state_of(optimizer)[:1] if tensor is not None]

    @rule()
    def forward(self):
        self.pending.append(self.both())

    @precondition(lambda self: self.pending)
    @rule(which=st.integers(0, 9), retain=st.booleans())
    def backward(self, which, retain):
        position = which % len(self.pending)
        self.backward_of([self.pending[position] if retain else self.pending.pop(position)], retain)

    @rule()
    def zero_grad(self):
        self.ours.zero_grad(), self.twin.zero_grad()

    @rule(calls=often(3))
    def infer_on_another_stream(self, calls):
        (side := devabs.Stream()).wait_stream(self.stream)
        with side, torch.no_grad():
            for _ in range(calls):
                self.both()
        self.stream.wait_stream(side)
        devabs.synchronize()  # what is kept was made on that stream, and may be freed on this one

    @precondition(lambda self: self.kept and not self.pending)
    @rule()
    def write_to_a_result(self):
        with torch.inference_mode():
            for results in self.kept[-1]:
                results[0].add_(1)

    @rule(rows=st.sampled_from([1, 2, 3, 5]))
    def change_size(self, rows):
        self.rows = rows

    @rule(scale=st.sampled_from([0.5, 0.25, 2.0]), step=st.sampled_from([2, 3, 7]))
    def change_numbers(self, scale, step):
        self.scale, self.step = scale, step

    @rule()
    def change_dtype(self):
        self.pending.clear()
        self.dtype = torch.float64 if self.dtype == torch.float32 else torch.float32
        self.ours.to(self.dtype), self.twin.to(self.dtype)
        self.renew_the_optimizer(reloads=True)

    @rule(change=st.sampled_from(["training", "autocast", "gain"]))
    def change_mode(self, change):
        if change == "autocast":
            self.autocast, self.limit = not self.autocast, 0.06
        for model in (self.ours, self.twin):
            model.train(model.training != (change == "training"))
            model.gains[0][0] ^= 3 * (change == "gain")

    @rule(flags=st.sampled_from(list(FLAGS)))
    def change_flags(self, flags):
        self.flags = flags

    @rule(kind=st.sampled_from(list(HOOKS)))
    def add_or_remove_a_hook(self, kind):
        for handle in self.hooks:
            handle.remove()
        self.hooks = [] if self.hooks else [HOOKS[kind](model.layer) for model in (self.ours, self.twin)]

    @rule(how=st.sampled_from(["in place", "data", "assign"]))
    def replace_weights(self, how):
        self.pending.clear()
        state = {name: torch.randn_like(value) / 3 for name, value in self.twin.state_dict().items()}
        for model in (self.ours, self.twin):
            if how == "data":
                for name, value in model.state_dict(keep_vars=True).items():
                    value.data = state[name].clone()
            else:
                model.load_state_dict(copy.deepcopy(state), assign=how == "assign")

    @rule(bad=st.sampled_from([None, -1, WORDS]))
    def fail(self, bad):
        """With a wrong width, or with an index out of range where that does not end the use of the device."""
        x, ids, *rest = self.arguments()
        if bad is None or self.place.type != "cpu" or type(self.ours) is Scores:
            x = x[..., 1:]
        else:
            ids[0, 0] = bad
        for run in (self.fast, self.twin):
            with pytest.raises((RuntimeError, IndexError)), torch.no_grad():
                run(x, ids, *rest)

    @rule(action=st.sampled_from(["release", "release", "freeze", "compile"]))
    def manage(self, action):
        if action == "compile":
            self.teardown()
            self.fast = devabs.compile(self.ours)
        else:
            operator.methodcaller(action)(self.fast), operator.methodcaller(action)(self.fast_step)

    @precondition(lambda self: self.loaded is None and not self.pending)
    @rule()
    def export(self):
        with tempfile.TemporaryDirectory() as folder:
            devabs.export(self.ours, example := self.arguments(), f"{folder}/model")
            self.loaded = devabs.load(f"{folder}/model"), copy.deepcopy(self.twin), example

    @precondition(lambda self: self.loaded)
    @rule(calls=often(4), reloads=st.booleans())
    def call_the_export(self, calls, reloads):
        loaded, twin, (x, *rest) = self.loaded
        with torch.no_grad(), FLAGS[self.flags]():
            if reloads:
                twin.load_state_dict(self.twin.state_dict())
                loaded.load_state_dict(twin.state_dict())
            for _ in range(calls):
                x = torch.randn_like(x)
                self.agree(*(pair := (loaded(x, *rest), twin(x.clone(), *rest))))
                self.kept.append(pair)

    @invariant()
    def what_was_kept_is_intact(self):
        for pair in self.kept:
            self.agree(*pair)
        self.agree(*([*model.buffers()] for model in (self.ours, self.twin)))
        assert devabs.current_stream() == self.stream
