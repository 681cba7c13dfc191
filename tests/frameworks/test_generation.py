"""``devabs.compile(model).generate``, beside the model's own."""

import copy
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import can_replay
from torch._dynamo.utils import counters

import devabs

t = pytest.importorskip("transformers")
pytestmark = pytest.mark.devabs(capability="capture")

WORDS = 96
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {
    "num_hidden_layers": 1,
    "vocab_size": WORDS,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "eos_token_id": None,
}


def causal(place, kind="llama", **more):
    return t.AutoModelForCausalLM.from_config(t.AutoConfig.for_model(kind, **SIZES | more)).to(place).eval()


def prompts(place, *lengths):
    """They are padded on the left."""
    mask = (torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]).long().to(place)
    return {"input_ids": torch.randint_like(mask, 3, WORDS) * mask, "attention_mask": mask}


def both(fast, model, *args, **settings):
    found = []
    for run in (fast, model):
        torch.manual_seed(7)
        found.append(run.generate(*args, **{"max_new_tokens": 10} | settings))
    return found


def agree(fast, model, *args, **settings):
    """Hold the tokens, the scores, the logits and the cache to those of the model's own ``generate``."""
    got, want = both(
        fast, model, *args, return_dict_in_generate=True, output_scores=True, output_logits=True, **settings
    )
    assert type(got) is type(want) and list(got) == list(want) and got.sequences.tolist() == want.sequences.tolist()
    torch.testing.assert_close((got.scores, got.logits), (want.scores, want.logits), rtol=2e-3, atol=2e-3)
    same_caches(got[-1], want[-1], settings.get("attention_mask"))
    return got


def same_caches(got, want, mask=None):
    """What lies under padding is never read, and differs from kernel to kernel."""
    assert type(got) is type(want) and got.get_seq_length() == want.get_seq_length()
    skipped = 0 if mask is None else int((mask == 0).sum(1).max())
    for ours, theirs in zip(*(getattr(each, "self_attention_cache", each).layers for each in (got, want)), strict=True):
        assert ours.keys.shape == theirs.keys.shape
        pairs = ((each.keys[:, :, skipped:], each.values[:, :, skipped:]) for each in (ours, theirs))
        torch.testing.assert_close(*pairs, rtol=2e-3, atol=2e-3)


def reasons(fast):
    return [each.reason for each in devabs.stats(fast).fallbacks if each.kind == "stock loop"]


def is_fast(fast):
    stats = devabs.stats(fast)
    slow = [each for each in stats.fallbacks if each.kind in ("stock loop", "eager", "graph break", "no replay")]
    assert not slow and stats.replays >= stats.calls - 2 * stats.graphs and stats.replays, stats
    return True


def compiles():
    return counters["stats"]["unique_graphs"]


def test_any_length_replays_and_the_cache_grows_with_no_compile(place):
    fast = devabs.compile(model := causal(place), replay="require")
    agree(fast, model, **prompts(place, 6))
    before = compiles()
    for length, count in ((11, 3), (2, 1), (250, 12), (30, 5)):
        agree(fast, model, **prompts(place, length), max_new_tokens=count)
    got, want = both(fast, model, **prompts(place, 250), max_new_tokens=270)
    assert got.shape == want.shape == (1, 520) and is_fast(fast) and compiles() == before
    with torch.no_grad():  # Over so many tokens a tie may be broken otherwise, so each must be as good as eager's.
        logits = model(got[:, :-1]).logits[0, 249:]
    assert (logits.amax(1) - logits.gather(1, got[0, 250:, None])[:, 0]).max() < 1e-2


def test_a_step_is_launched_before_the_last_tokens_are_read(place):
    fast, seen = devabs.compile(causal(place)), []

    class Streamer:
        put = staticmethod(lambda tokens: seen.append(devabs.stats(fast).calls))
        end = staticmethod(lambda: None)

    fast.generate(**prompts(place, 5), max_new_tokens=4, streamer=Streamer)
    assert seen == [0, 3, 5, 7, 8]  # The prefill, the first choice and the next step come before the first token.


SAMPLING = [
    {"top_k": 5},
    {"top_k": None},
    {"temperature": 0.6, "top_k": 20, "top_p": 0.8},
    {"temperature": 1.7, "top_k": 1000, "top_p": 0.5},
    {"top_k": None, "min_p": 0.2, "repetition_penalty": 1.4},
    {"top_p": 0.0},
    {"top_k": 30, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 0.7, "suppress_tokens": [4, 5, 500]},
    {"eos_token_id": list(range(3, 40)), "min_new_tokens": 4, "begin_suppress_tokens": list(range(40, 80))},
    # The graph does not do these, or not in this order.
    {"typical_p": 0.7, "temperature": 0.8},
    {"no_repeat_ngram_size": 1, "repetition_penalty": 1.2, "top_p": 0.9},
    {"renormalize_logits": True, "top_k": 7},
]


@pytest.mark.parametrize("lengths", [(6,), (4, 7, 5)], ids=["one", "batch"])
def test_sampling_follows_the_seed_and_its_settings_change_with_no_compile(lengths, place):
    fast, counts = devabs.compile(model := causal(place)), set()
    for settings in SAMPLING:
        agree(fast, model, **prompts(place, *lengths), do_sample=True, **settings)
        counts.add(compiles())
    assert len(counts) == 1 and is_fast(fast)
    # Logits tie in half precision. Transformers keeps any of those at top-p's edge, so only their number is compared.
    tied = {
        "logits_processor": [lambda _, scores: scores.round()],
        "return_dict_in_generate": True,
        "output_scores": True,
    }
    for settings in SAMPLING[:7]:
        found = both(fast, model, **prompts(place, *lengths), do_sample=True, max_new_tokens=1, **settings, **tied)
        torch.testing.assert_close(*(each.scores[0].sort().values for each in found))


def test_the_rows_of_a_batch_end_apart(place):
    fast, ends, counts = devabs.compile(model := causal(place)), list(range(3, 20)), set()
    for lengths in ((3, 8), (5, 2, 9), range(2, 13), range(2, 34)):
        got = agree(
            fast, model, **prompts(place, *lengths), eos_token_id=ends, max_new_tokens=60, repetition_penalty=2.0
        )
        counts.add(compiles())
    made = (got.sequences[:, 33:] != 0).sum(1)
    assert made.min() < made.max() < 60 and len(counts) == 1 and is_fast(fast)
    agree(fast, model, **prompts(place, 4, 6), do_sample=True, num_return_sequences=3)


def test_the_users_callbacks_see_what_they_would_and_no_step_past_the_end(place):
    model = causal(place)
    fast, given, logs = devabs.compile(model), prompts(place, 4, 6), []
    for run in (fast, model):
        logs.append(log := [])

        def processor(tokens, scores, log=log):
            log.append(("processor", tokens.tolist()))
            return scores.roll(1, 1)

        def criterion(tokens, scores, log=log):
            log.append(("criterion", tokens.tolist(), len(scores)))
            return torch.tensor([9, 11], device=place) <= tokens.shape[1]

        class Streamer:
            put = staticmethod(lambda tokens, log=log: log.append(("put", tokens.tolist(), tokens.device.type)))
            end = staticmethod(lambda log=log: log.append(("end",)))

        callbacks = {"logits_processor": [processor], "stopping_criteria": [criterion], "streamer": Streamer}
        result = run.generate(**given, **callbacks, max_new_tokens=20, return_dict_in_generate=True, output_scores=True)
        log.append(("result", result.sequences.tolist(), len(result.scores)))
    # On a GPU, Transformers' own loop calls them for a step past the end.
    ours, theirs = (
        sorted(
            (
                each
                for each in log
                if each[0] in ("put", "end", "result") or len(each[1][0]) <= 10 + (each[0] == "criterion")
            ),
            key=lambda each: each[0],
        )
        for log in logs
    )
    assert ours == theirs and len(ours) == len(logs[0]) == 18 and is_fast(fast)


@pytest.mark.parametrize(("kind", "more"), [("llama", {}), ("mistral", {"sliding_window": 5})], ids=["full", "window"])
def test_a_chat_goes_on_from_a_cache_that_is_handed_in(kind, more, place):
    model = causal(place, kind, **more)
    fast, caches = devabs.compile(model), [t.DynamicCache(config=model.config) for _ in range(2)]
    text = prompts(place, 3)["input_ids"]
    for turn in range(4):
        settings = {"max_new_tokens": 8, "eos_token_id": list(range(3, 25)), "attention_mask": torch.ones_like(text)}
        got, want = (run.generate(text, past_key_values=each, **settings) for run, each in zip((fast, model), caches))
        assert got.tolist() == want.tolist()
        same_caches(*caches)
        text = torch.cat([got, prompts(place, 2 + turn)["input_ids"]], 1)
    assert is_fast(fast)


def test_layers_with_and_without_a_window(place):
    kinds = ["sliding_attention", "full_attention"]
    model = causal(place, "gemma3_text", num_hidden_layers=2, layer_types=kinds, sliding_window=4, head_dim=16)
    fast = devabs.compile(model)
    for lengths in ((9, 3), (6, 12, 7)):
        agree(fast, model, **prompts(place, *lengths), repetition_penalty=3.0)
    assert is_fast(fast)


def test_a_text_may_end_at_the_models_last_position(place):
    model = (
        t.GPT2LMHeadModel(t.GPT2Config(vocab_size=WORDS, n_positions=12, n_embd=32, n_layer=1, n_head=2))
        .to(place)
        .eval()
    )
    fast, given = devabs.compile(model), prompts(place, 8)

    def criterion(tokens, scores):
        return torch.full((1,), tokens.shape[1] == 13, device=place)

    got = fast.generate(**given, max_new_tokens=30, stopping_criteria=[criterion])
    assert got.tolist() == model.generate(**given, max_new_tokens=5).tolist() and is_fast(fast)


def test_embeddings_as_the_prompt(place):
    fast = devabs.compile(model := causal(place))
    for length in (4, 7):
        agree(fast, model, inputs_embeds=torch.randn(1, length, 32, device=place))
    assert is_fast(fast)


def test_an_encoder_decoder_takes_any_length_with_no_compile(place):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    model = t.T5ForConditionalGeneration(t.T5Config(vocab_size=WORDS, **sizes)).to(place).eval()
    fast, counts = devabs.compile(model), set()
    for lengths in ((5, 9), (20, 3, 11), (70, 8)):
        given = {name: each.flip(1) for name, each in prompts(place, *lengths).items()}
        agree(fast, model, **given, repetition_penalty=5.0)
        counts.add(compiles())
    assert len(counts) == 1 and is_fast(fast)


def test_whisper(place):
    sizes = {
        f"{part}_{name}": size
        for part in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
    }
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = t.WhisperConfig(
        vocab_size=WORDS,
        d_model=32,
        max_source_positions=20,
        init_std=0.3,
        begin_suppress_tokens=[5],
        **sizes,
        **tokens,
    )
    fast = devabs.compile(model := t.WhisperForConditionalGeneration(config).to(place).eval())
    for _ in range(3):
        got, want = both(fast, model, torch.randn(1, 80, 40, device=place), suppress_tokens=[7, 9])
        assert got.tolist() == want.tolist()
    assert is_fast(fast)


def test_lora_adapters_can_be_switched_off_between_requests(place):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=2, lora_alpha=64, init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(causal(place), lora).eval()
    fast, given = devabs.compile(model), prompts(place, 6)
    adapted = agree(fast, model, **given)
    with fast.disable_adapter():
        plain = agree(fast, model, **given)
    assert adapted.sequences.tolist() != plain.sequences.tolist() and is_fast(fast)
    assert copy.deepcopy(model).generate(**given, max_new_tokens=10).tolist() == adapted.sequences.tolist()


STOCK = {
    "beam search": lambda model: {"num_beams": 2},
    "assisted": lambda model: {"prompt_lookup_num_tokens": 2},
    "hidden states": lambda model: {"output_hidden_states": True},
    "no cache": lambda model: {"use_cache": False},
    "StaticCache": lambda model: {"cache_implementation": "static"},
    "hooks": lambda model: model.lm_head.register_forward_hook(lambda _, __, logits: -logits) and {},
}


@pytest.mark.parametrize("reason", STOCK)
def test_all_else_goes_through_the_stock_loop_over_the_compiled_forward(reason, place):
    model = causal(place)
    fast, settings = (
        devabs.compile(model),
        STOCK[reason](model) | {"max_new_tokens": 4, "return_dict_in_generate": True},
    )
    torch.manual_seed(1)
    with torch.compiler.set_stance("force_eager"):
        want = model.generate(**(given := prompts(place, 5)), **settings, disable_compile=True)
    assert fast.generate(**given, **settings).sequences.tolist() == want.sequences.tolist()
    (note,) = reasons(fast)
    assert reason in note and devabs.stats(fast).graphs and "_compiled_call" not in vars(model)


def test_a_model_that_prepares_a_later_step_in_its_own_way_keeps_that(place):
    class Late(t.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, input_ids, **kwargs):
            inputs = super().prepare_inputs_for_generation(input_ids, **kwargs)
            return inputs | ({"position_ids": inputs["position_ids"] * 2} if input_ids.shape[1] > 9 else {})

    fast = devabs.compile(model := Late(t.LlamaConfig(**SIZES)).to(place).eval())
    agree(fast, model, **prompts(place, 4), max_new_tokens=3)
    assert not reasons(fast)
    agree(fast, model, **prompts(place, 4))
    assert "position_ids in its own way" in reasons(fast)[0]


def test_two_threads_generate_at_once(devabs_device, place):
    fast = devabs.compile(model := causal(place), device=devabs_device)
    given = [prompts(place, length) for length in range(3, 11)]
    want = [model.generate(**each, max_new_tokens=12).tolist() for each in given]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda each: fast.generate(**each, max_new_tokens=12).tolist(), given)) == want
    assert devabs.stats(fast).replays > 150 or not can_replay(devabs_device)


def test_an_interrupt_or_scores_that_are_not_finite_leave_the_model_usable(place):
    fast, given, calls = devabs.compile(model := causal(place)), prompts(place, 5), itertools.count()

    def interrupt(tokens, scores):
        if next(calls) == 4:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        fast.generate(**given, max_new_tokens=10, logits_processor=[interrupt])
    with pytest.raises(RuntimeError, match="`nan` or `inf`"):
        fast.generate(
            **given, max_new_tokens=10, do_sample=True, logits_processor=[lambda _, scores: scores * torch.nan]
        )
    agree(fast, model, **given)
    with torch.no_grad():
        model.lm_head.weight.neg_()
    agree(fast, model, **given, cache_implementation=None)
    got, want = both(fast, model, **given, cache_implementation="static", disable_compile=True)
    assert got.tolist() == want.tolist() and is_fast(fast)


def test_transformers_is_not_imported_for_another_model(devabs_device):
    program = """import sys, torch, devabs
class Model(torch.nn.Linear):
    def predict(self, x):
        return self(x)
devabs.compile(Model(2, 2), backend="aot_eager").predict(torch.ones(2))
assert not {"transformers", "devabs.generation"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_processor_may_change_the_model_between_steps(place):
    model = causal(place)
    fast, given, found = devabs.compile(model), prompts(place, 5), []

    def processor(tokens, scores):
        model.model.norm.variance_epsilon = 1e4 if tokens.shape[1] > 9 else 1e-6
        return scores

    for run in (fast, model):
        model.model.norm.variance_epsilon = 1e-6
        settings = {"max_new_tokens": 9, "return_dict_in_generate": True, "output_logits": True}
        found.append(run.generate(**given, **settings, logits_processor=[processor]).logits[:9])
    torch.testing.assert_close(*found, rtol=2e-3, atol=2e-3)


def test_a_model_that_counts_its_calls_in_python_goes_on_counting(place):
    class Counting(torch.nn.Identity):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * (1 + self.calls % 3)

    model = causal(place)
    model.model.norm = Counting()
    agree(devabs.compile(copy.deepcopy(model)), model, **prompts(place, 5), max_new_tokens=6)


def test_transformers_own_way_to_compile_the_step_captures_it_once(place):
    model, config = causal(place), t.CompileConfig(backend="devabs", fullgraph=True)
    config._compile_all_devices = True
    for given in (prompts(place, 6) for _ in range(3)):
        got = model.generate(**given, max_new_tokens=6, cache_implementation="static", compile_config=config)
        assert got.tolist() == model.generate(**given, max_new_tokens=6).tolist()
    assert (devabs.stats(model).captures, compiles()) == (1, 1) and is_fast(model)


def test_under_a_default_device(place):
    fast = devabs.compile(model := causal(place))
    with place:
        agree(fast, model, **prompts(place, 5), do_sample=True)
    assert is_fast(fast)


def test_half_precision_errs_no_more_than_twice_eager(place):
    exact = causal(place).bfloat16().float()
    exact.model.rotary_emb = causal(place).model.rotary_emb
    model = copy.deepcopy(exact).bfloat16()
    model.model.rotary_emb, errors = exact.model.rotary_emb, []
    settings = {"max_new_tokens": 40, "return_dict_in_generate": True, "output_logits": True, "do_sample": True}
    for result in both(fast := devabs.compile(model), model, **prompts(place, 6, 6, 6), **settings):
        with torch.no_grad():
            errors.append((torch.stack(result.logits, 1) - exact(result.sequences[:, :-1]).logits[:, 5:]).norm())
    assert errors[0] <= 2 * errors[1] and is_fast(fast)


def test_on_eagers_kernels(place):
    fast = devabs.compile(model := causal(place), backend="aot_eager", replay="require")
    agree(fast, model, **prompts(place, 5), do_sample=True)
    assert is_fast(fast)
