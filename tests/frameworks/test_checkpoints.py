"""Published models, run as their users run them."""

import copy

import pytest
import torch

import devabs

pytestmark = [pytest.mark.long, pytest.mark.sim, pytest.mark.timeout(1200)]
SENTENCES = ["A cat sat on the mat.", "The market fell today.", "Rain is due by noon.", "She plays the cello."]


def close(got, want, tolerance=1e-3):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


def test_an_embedder(place):
    model = pytest.importorskip("sentence_transformers").SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    batches = [SENTENCES[number:] + SENTENCES[:number] for number in range(4)]
    want = [model.encode(batch) for batch in batches]
    close(list(map((fast := devabs.compile(model)).encode, batches)), want)
    assert devabs.stats(fast).replays >= 3, devabs.stats(fast)
    model.compile(backend="devabs")
    close([model.encode(batch) for batch in batches], want)
    assert devabs.stats(model).replays >= 3, devabs.stats(model)


def test_a_fine_tune_is_saved_and_resumed(place, tmp_path):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

    name, no_dropout = "distilbert/distilbert-base-uncased", ("dropout", "attention_dropout", "seq_classif_dropout")
    tokenizer = AutoTokenizer.from_pretrained(name)
    start = AutoModelForSequenceClassification.from_pretrained(name, **dict.fromkeys(no_dropout, 0.0))
    rows = [
        {**tokenizer(text + " Yes." * number), "label": number % 2, "text": text}
        for number, text in enumerate(SENTENCES * 2)
    ]

    def trained(model, folder, resume=None):
        settings = {"max_steps": 8, "save_steps": 4, "optim": "sgd", "learning_rate": 0.01, "use_cpu": True}
        sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
        arguments = TrainingArguments(tmp_path / folder, **settings, **sizes)
        trainer = Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)  # It pads to the longest.
        trainer.train(resume)
        trainer.save_model()
        return trainer.evaluate(rows)["eval_loss"], model.state_dict()

    want, first, second = trained(copy.deepcopy(start), "eager"), *(devabs.compile(copy.deepcopy(start)) for _ in "ab")
    close(trained(first, "whole"), want, 1e-4)
    close(trained(second, "resumed", str(tmp_path / "whole/checkpoint-4")), want, 1e-4)
    close(AutoModelForSequenceClassification.from_pretrained(tmp_path / "resumed").state_dict(), want[1], 1e-4)
    assert devabs.stats(first).replays >= 12 and devabs.stats(second).replays >= 4, devabs.stats([first, second])


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_pipeline_generates_text(name, place):
    from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token, fast, found = tokenizer.eos_token, devabs.compile(model), []
    texts = [[{"role": "user", "content": text}] for text in SENTENCES] if tokenizer.chat_template else SENTENCES
    for run in (fast, model):
        write = pipeline("text-generation", run, tokenizer=tokenizer, device="cpu", max_new_tokens=24)
        torch.manual_seed(0)
        greedy = write(texts[:3], do_sample=False, batch_size=3, stop_strings=[".", "\n"], tokenizer=tokenizer)
        found.append([greedy, write(texts, do_sample=True, top_p=0.9, temperature=0.7, batch_size=2)])
    assert found[0] == found[1] and fast.stats().replays > 40 and not fast.stats().fallbacks, fast.stats()


def test_flan_t5_answers(place):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    model, tokenizer = (kind.from_pretrained("google/flan-t5-small") for kind in (AutoModelForSeq2SeqLM, AutoTokenizer))
    fast = devabs.compile(model)
    for count in (2, 4, 3):
        given = tokenizer(
            [f"Translate to German: {text}" for text in SENTENCES[:count]], padding=True, return_tensors="pt"
        )
        assert torch.equal(*(run.generate(**given, max_new_tokens=20) for run in (fast, model)))
    assert fast.stats().replays > 40 and not fast.stats().fallbacks, fast.stats()


def test_gpt2_generates(place):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = (kind.from_pretrained("openai-community/gpt2") for kind in (AutoModelForCausalLM, AutoTokenizer))
    prompts = [tokenizer(text, return_tensors="pt", truncation=True, max_length=4) for text in SENTENCES]
    settings = {"max_new_tokens": 10, "min_new_tokens": 10, "do_sample": False, "pad_token_id": 0}
    want, history = [model.generate(**prompt, **settings) for prompt in prompts], []
    model.forward = devabs.compile(model.forward, fullgraph=True)
    for prompt, tokens in zip(prompts, want):
        assert torch.equal(model.generate(**prompt, **settings, cache_implementation="static"), tokens)
        history.append(devabs.stats(model))
    assert {(stats.graphs, stats.captures) for stats in history[1:]} == {(2, 2)} and history[-1].replays == 38, history


def test_whisper_transcribes(place):
    from transformers import pipeline

    transcribe = pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")
    time = torch.arange(32000) / 16000
    sounds = [(torch.sin(time * pitch) * torch.sin(time * 9)).numpy() for pitch in (900, 1400, 2500)]
    settings = {"max_new_tokens": 8, "min_new_tokens": 8, "language": "en", "num_beams": 1}
    want, history = [transcribe(sound, generate_kwargs=settings) for sound in sounds], []
    model, transcribe.model = transcribe.model, devabs.compile(transcribe.model)
    assert [transcribe(sound, generate_kwargs=settings) for sound in sounds] == want
    assert devabs.stats(transcribe).replays > 35 and not devabs.stats(transcribe).fallbacks, devabs.stats(transcribe)
    transcribe.model, model.forward = model, devabs.compile(model.forward)
    for sound, text in zip(sounds, want):
        assert transcribe(sound, generate_kwargs=settings | {"cache_implementation": "static"}) == text
        history.append(devabs.stats(transcribe))
    assert history[1].captures == history[-1].captures and history[-1].replays - history[-2].replays >= 7, history


def test_a_timm_model(place, inference):
    model = pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True).eval()
    fast = devabs.compile(model)
    for image in torch.randn(4, 1, 3, 224, 224):
        close(fast(image), model(image))
    assert fast.default_cfg is model.default_cfg and devabs.stats(fast).replays == 3


def test_an_exported_classifier_gives_its_output_class(place, tmp_path):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    example, tokens = (
        tokenizer(text, return_tensors="pt", padding="max_length", max_length=12) for text in SENTENCES[:2]
    )
    devabs.export(model, (), tmp_path / "model.devabs", kwargs=example)
    close(devabs.load(tmp_path / "model.devabs")(**tokens).logits, model(**tokens).logits)
