"""Training loops as people write them, with the one line that compiles: ``loops.py trainer graphs``.

Each contender has a process of its own, so that its peak memory is its own. Weights are random.
"""

import copy
import functools
import itertools
import math
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import decoders
import torch
from torch import nn
from torch.nn import functional as F

import devabs
from devabs.bench import run
from devabs.bench.contenders import DEVABS, REDUCE_OVERHEAD, Config

DEFAULT = "torch.compile"
COMPILERS = {DEFAULT: torch.compile, REDUCE_OVERHEAD: functools.partial(torch.compile, mode=REDUCE_OVERHEAD)}
COMPILERS[DEVABS] = devabs.compile
Compile = Callable[[Any], Any]
Loop = Callable[[int, Callable[[], None]], float]  # It takes so many steps, marks the end of each, and gives a loss.
half = functools.partial(torch.autocast, "cuda", torch.bfloat16)


def texts(count: int) -> list[dict[str, torch.Tensor]]:
    """Return sentences of about 30 tokens and at most 128, whose first token gives the label away."""
    lengths = (min(4 + int(random.lognormvariate(3.2, 0.6)), 128) for _ in range(count))
    return [{"input_ids": (ids := torch.randint(3, 1000, (length,))), "labels": ids[0] % 2} for length in lengths]


def collate(rows: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    ids = nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": ids.ne(0).long(),
        "labels": torch.stack([row["labels"] for row in rows]),
    }


def transformer(kind: str, name: str, **sizes: Any) -> Any:
    import transformers

    return (
        getattr(transformers, f"AutoModelFor{kind}")
        .from_config(transformers.AutoConfig.for_model(name, **sizes))
        .cuda()
    )


def of_steps(step: Callable[[Any], torch.Tensor], batch: Callable[[], Any]) -> Loop:
    """The batches are made beforehand, and each step's loss is read."""

    def loop(count: int, mark: Callable[[], None]) -> float:
        for given in [batch() for _ in range(count)]:
            torch.compiler.cudagraph_mark_step_begin()
            loss = step(given).item()
            mark()
        return loss

    return loop


def stepping(weights: Iterator[nn.Parameter], loss_of: Callable[[Any], torch.Tensor]) -> Callable[[Any], torch.Tensor]:
    trained = [weight for weight in weights if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 5e-5, fused=True)

    def step(batch: Any) -> torch.Tensor:
        optimizer.zero_grad()
        with half():
            loss = loss_of(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        return loss.detach()

    return step


def trainer(compile: Compile) -> Loop:
    import transformers as t

    model = compile(transformer("SequenceClassification", "distilbert"))

    def loop(count: int, mark: Callable[[], None]) -> float:
        clock = type("Clock", (t.TrainerCallback,), {"on_step_end": lambda *_, **__: mark()})
        with tempfile.TemporaryDirectory() as folder:
            settings = {"save_strategy": "no", "disable_tqdm": True, "remove_unused_columns": False, "bf16": True}
            arguments = t.TrainingArguments(
                folder, max_steps=count, per_device_train_batch_size=16, seed=random.randrange(999), **settings
            )
            fit = t.Trainer(model, arguments, collate, texts(16 * count), callbacks=[clock])
            fit.remove_callback(t.PrinterCallback)
            return fit.train().training_loss

    return loop


def own_step(compile: Compile) -> Loop:
    model = transformer("SequenceClassification", "distilbert").train()
    step = compile(stepping(model.parameters(), lambda batch: model(**batch).loss))
    return of_steps(step, lambda: {name: each.cuda() for name, each in collate(texts(16)).items()})


def lightning(compile: Compile) -> Loop:
    import pytorch_lightning as pl

    class Classifier(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            sizes = {"num_hidden_layers": 6, "hidden_size": 384, "intermediate_size": 1536, "vocab_size": 30_000}
            self.net = transformer("SequenceClassification", "roberta", pad_token_id=0, **sizes).train()

        def training_step(self, batch: Any) -> torch.Tensor:
            self.log("loss", loss := self.net(**batch).loss)
            return loss

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), 5e-5, fused=True)

    model = compile(Classifier())

    def loop(count: int, mark: Callable[[], None]) -> float:
        clock = pl.callbacks.LambdaCallback(on_train_batch_end=lambda *_: mark())
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        fit = pl.Trainer(max_epochs=1, devices=1, precision="bf16-mixed", callbacks=[clock], **quiet)
        fit.strategy.teardown = lambda: None  # It would move the model to the host between two of our runs.
        fit.fit(model, torch.utils.data.DataLoader(texts(16 * count), 16, collate_fn=collate))
        return fit.callback_metrics["loss"].item()

    return loop


def gpt2(**sizes: int) -> Any:
    model = transformer("CausalLM", "gpt2", use_cache=False, resid_pdrop=0.0, attn_pdrop=0.0, embd_pdrop=0.0, **sizes)
    model.loss_type = "ForCausalLM"
    return model.train()


def small_gpt(compile: Compile) -> Loop:
    """It runs in float16 with a scaler, on two micro-batches, at a rate that it sets itself."""
    model, numbers = compile(gpt2(n_layer=6, n_embd=384, n_head=6, vocab_size=1000)), itertools.count()
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler()

    def step(parts: torch.Tensor) -> torch.Tensor:
        optimizer.param_groups[0]["lr"] = 5e-4 * (1 + math.cos(next(numbers) / 50))
        for ids in parts:
            with torch.autocast("cuda", torch.float16):
                loss = model(input_ids=ids, labels=ids).loss / len(parts)
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss

    return of_steps(step, lambda: torch.randint(1000, (2, 16, 256), device="cuda"))


def _on_tokens(model: Any, *shape: int) -> Loop:
    step = stepping(model.parameters(), lambda ids: model(input_ids=ids, labels=ids, use_cache=False).loss)
    return of_steps(step, lambda: torch.randint(1000, shape, device="cuda"))


def pretraining(compile: Compile) -> Loop:
    return _on_tokens(compile(gpt2(vocab_size=50304)), 8, 1024)


def lora(compile: Compile) -> Loop:
    import peft

    base = decoders.build("llama_1b", torch.device("cuda"), torch.bfloat16)
    adapted = peft.get_peft_model(
        base, peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    )
    return _on_tokens(compile(adapted.train()), 4, 512)


def vit(compile: Compile) -> Loop:
    model, labels = (
        compile(transformer("ImageClassification", "vit", num_labels=1000).train()),
        torch.arange(128).cuda(),
    )
    images = torch.randn(128, 3, 224, 224, device="cuda")
    return of_steps(stepping(model.parameters(), lambda x: model(x, labels=labels).loss), lambda: images)


def perceptron(*widths: int) -> nn.Module:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).cuda()


def actor_critic(compile: Compile) -> Loop:
    """This is a soft actor-critic's update, with two optimizers and targets that follow through ``.data``."""
    actor, critics = perceptron(17, 256, 256, 12), nn.ModuleList(perceptron(23, 256, 256, 1) for _ in range(2))
    targets, optimizers = copy.deepcopy(critics), [torch.optim.Adam(each.parameters()) for each in (critics, actor)]

    def value(pair: nn.ModuleList, state: torch.Tensor) -> torch.Tensor:
        mean, spread = actor(state).chunk(2, 1)
        normal = torch.distributions.Normal(mean, spread.clamp(-5, 2).exp())
        action = (raw := normal.rsample()).tanh()
        entropy = ((1.000001 - action**2).log() - normal.log_prob(raw)).sum(1, keepdim=True)
        return torch.minimum(*(critic(torch.cat([state, action], 1)) for critic in pair)) + 0.2 * entropy

    def descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    def update(batch: torch.Tensor) -> torch.Tensor:
        taken, reward, following = batch.split([23, 1, 17], 1)
        with torch.no_grad():
            goal = reward + 0.99 * value(targets, following)
        loss = descend(optimizers[0], sum(F.mse_loss(critic(taken), goal) for critic in critics))
        descend(optimizers[1], -value(critics, taken[:, :17]).mean())
        for target, weight in zip(targets.parameters(), critics.parameters()):
            target.data.copy_(0.995 * target.data + 0.005 * weight.data)
        return loss

    return of_steps(compile(update), lambda: torch.randn(256, 41, device="cuda"))


def graphs(compile: Compile) -> Loop:
    """Five rounds of message passing run on batches of 64 molecules, whose counts of nodes and edges seldom recur."""
    rounds = nn.ModuleList(nn.ModuleList([perceptron(256, 128, 128), perceptron(256, 128, 128)]) for _ in range(5))
    head = perceptron(128, 128, 1)

    def loss_of(batch: Any) -> torch.Tensor:
        nodes, (sources, targets), owners, labels = batch
        for message, update in rounds:
            sent = message(torch.cat([nodes[sources], nodes[targets]], 1))
            received = torch.zeros_like(nodes).index_add(0, targets, sent.float())
            nodes = F.layer_norm(nodes + update(torch.cat([nodes, received], 1)), (128,))
        return F.mse_loss(head(nodes.new_zeros(64, 128).index_add(0, owners, nodes))[:, 0], labels)

    def batch() -> Any:
        owners = torch.repeat_interleave(torch.randint(10, 40, (64,))).cuda()
        edges = torch.randint(len(owners), (2, int(len(owners) * random.uniform(2, 2.3))), device="cuda")
        return torch.randn(len(owners), 128, device="cuda"), edges, owners, torch.randn(64, device="cuda")

    return of_steps(compile(stepping(itertools.chain(rounds.parameters(), head.parameters()), loss_of)), batch)


# Each has the steps of one run. reduce-overhead records a graph for each size, and refuses to accumulate gradients.
PROGRAMS = {
    trainer: 60,
    own_step: 60,
    lightning: 60,
    graphs: 60,
    actor_critic: 60,
}
PROGRAMS |= {small_gpt: 30, pretraining: 30, vit: 30, lora: 30}
JOBS = [f"actor_critic:{REDUCE_OVERHEAD}"]  # The large ones come last, since they do not all fit the GPU together.
JOBS += [f"{each.__name__}:{way}" for each in PROGRAMS for way in (DEFAULT, DEVABS)]


class Looping:
    """Two runs warm it up, and the third is timed, on batches that it has not seen."""

    def __init__(self, name: str, config: Config, scratch: Path) -> None:
        program, _, self._way = name.partition(":")
        self._program, self.result = globals()[program], {"workload": name, "contenders": {}}

    def _compile(self, fn: Any) -> Any:
        self._compiled = COMPILERS[self._way](fn)
        return self._compiled

    def prepare(self, report: Callable[[str], None]) -> None:
        random.seed(0), torch.manual_seed(0)
        start, self._loop = time.perf_counter(), self._program(self._compile)
        for _ in range(2):
            report("compiling")
            self._loop(PROGRAMS[self._program], lambda: None)
        self._seconds = time.perf_counter() - start
        torch.cuda.empty_cache()  # Tuning kernels has taken memory too.
        torch.cuda.reset_peak_memory_stats()

    def time(self) -> None:
        marks = list[float]()
        loss = self._loop(PROGRAMS[self._program], lambda: marks.append(time.perf_counter() * 1e6))
        steps = [after - before for before, after in itertools.pairwise(marks)]
        figures = {"median_us": statistics.median(steps), "mean_us": statistics.mean(steps), "loss": loss}
        figures |= {"peak_reserved_mib": torch.cuda.max_memory_reserved() / 2**20, "compile_s": self._seconds}
        self.result["contenders"][self._way] = figures | {"correct": math.isfinite(loss)}
        self.result["fallbacks"] = list(map(str, devabs.stats(self._compiled).fallbacks)) if self._way == DEVABS else []


if __name__ == "__main__":
    names = [name for name in JOBS if name.partition(":")[0] in sys.argv[1:] or len(sys.argv) == 1]
    config = Config(devabs.current_device(), torch.bfloat16, 1, 0, 1, False)
    for result in run.run(Looping, names, config, 15)["workloads"]:
        print(
            result["workload"],
            result.get("failed", ""),
            *result.get("contenders", {}).values(),
            *result.get("fallbacks", ()),
        )
