"""Whole runs at lengths that vary, with masks, in the loops that frameworks have."""

import copy
import random

import pytest
import torch
import transformers as t

import devabs

pytestmark = [pytest.mark.devabs(capability="resizing"), pytest.mark.long("sycl")]
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}


def batches(count, place):
    """The second is the longest, and each has a padded row."""
    draw = random.Random(0).randint
    for length in (11, 40, *(draw(5, 39) for _ in range(count - 2))):
        ids = torch.randint(3, 50, (4, length), generator=torch.Generator().manual_seed(length))
        mask = (torch.arange(length) < torch.tensor([length, length, 3, length - 2])[:, None]).long()
        yield {"input_ids": (ids * mask).to(place), "attention_mask": mask.to(place)}


def close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)


def slow_paths(fast):
    return [note for note in devabs.stats(fast).fallbacks if note.kind in ("eager", "no replay", "new capture")]


@pytest.mark.parametrize("whole", [False, True], ids=["the model", "the step"])
def test_lora_with_gradient_checkpointing_resumes(whole, place):
    peft = pytest.importorskip("peft")
    base = t.LlamaForCausalLM(t.LlamaConfig(**SIZES, num_key_value_heads=1, use_cache=False))
    base.gradient_checkpointing_enable({"use_reentrant": False})
    start = (
        peft.get_peft_model(base, peft.LoraConfig(r=4, task_type="CAUSAL_LM", init_lora_weights=False))
        .to(place)
        .train()
    )

    def trainee(compile):
        model = copy.deepcopy(start)
        run, optimizer = model if whole else compile(model), torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        def step(batch):
            optimizer.zero_grad()
            (loss := run(**batch, labels=batch["input_ids"]).loss).backward()
            optimizer.step()
            return loss.detach()

        return (step := compile(step) if whole else step), step if whole else run, model, optimizer

    (step, fast, *ours), (eager, _, *theirs) = trainee(devabs.compile), trainee(lambda fn: fn)
    for number, batch in enumerate(batches(12, place)):
        for mine, other in zip(ours, theirs) if number == 8 else ():
            mine.load_state_dict(copy.deepcopy(other.state_dict()))
        close(step(batch), eager(batch))
    close(*((model.state_dict(), optimizer.state_dict()["state"]) for model, optimizer in (ours, theirs)))
    assert devabs.stats(fast).replays >= (10 if whole else 20), devabs.stats(fast)
    if torch.__version__ >= "2.13":  # Before, requires_grad_() on the embeddings breaks the graph.
        assert devabs.stats(fast).graphs == (2 if whole else 4) and not slow_paths(fast), devabs.stats(fast)


def test_lightning_logs_and_replays(place):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
            self.net, self.seen = t.RobertaForSequenceClassification(t.RobertaConfig(**SIZES, **no_dropout)), 0

        def training_step(self, batch):
            loss = self.net(**batch, labels=batch["input_ids"][:, 0] % 2).loss
            self.log("loss", loss, on_epoch=True, batch_size=4)
            self.seen += 1
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    found, quiet = [], dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    for task in (fast := devabs.compile(copy.deepcopy(start := Task())), start):
        trainer = lightning.Trainer(accelerator=place.type, devices=1, max_epochs=1, **quiet)
        trainer.fit(task, torch.utils.data.DataLoader(list(batches(14, "cpu")), batch_size=None))
        found.append((trainer.callback_metrics, task.state_dict(), task.seen))
    close(*found)
    assert devabs.stats(fast).replays >= 24 and not slow_paths(fast), devabs.stats(fast)
    assert [each.advice.what for each in devabs.stats(fast).fallbacks if each.kind == "graph break"] == ["it logs"]
