"""The suite's models for inference. Their weights are random, so nothing is downloaded."""

from collections.abc import Callable

import torch
from torch import nn

from devabs.bench.samples import SAMPLES
from devabs.bench.workloads import Workload, for_inference, image, made


class Pick(nn.Module):
    """Calls a transformers model with named inputs and returns one field of its output."""

    def __init__(self, model: nn.Module, names: list[str], field: str) -> None:
        super().__init__()
        self.model, self.names, self.field = model, names, field

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return getattr(self.model(**dict(zip(self.names, inputs))), self.field)


def keep_signal(model: nn.Module) -> nn.Module:
    """Under their default weights some networks ignore their input, and no output check could fail."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        elif isinstance(layer, nn.BatchNorm2d):
            nn.init.ones_(layer.weight)
    return model


def _tokens(count: int) -> torch.Tensor:
    return torch.randint(1, 1000, (1, count))


def _torchvision(name: str, side: int, **options: bool) -> Workload:
    import torchvision

    return keep_signal(torchvision.models.get_model(name, **options)), (image(side),)


def _timm(name: str, side: int) -> Workload:
    import timm

    return keep_signal(timm.create_model(name)), (image(side),)


def _bert() -> Workload:
    import transformers as t

    return Pick(t.BertModel(t.BertConfig()), ["input_ids"], "last_hidden_state"), (_tokens(32),)


def _llama() -> Workload:
    import transformers as t

    config = t.LlamaConfig(
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=12,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=49152,
        use_cache=False,
    )
    return Pick(t.LlamaForCausalLM(config), ["input_ids"], "logits"), (_tokens(16),)


def _clip() -> Workload:
    import transformers as t

    model = Pick(t.CLIPModel(t.CLIPConfig()), ["input_ids", "pixel_values"], "logits_per_image")
    return model, (_tokens(16), image(224))


def _gpt2() -> Workload:
    import transformers as t

    return Pick(t.GPT2LMHeadModel(t.GPT2Config(use_cache=False)), ["input_ids"], "logits"), (_tokens(24),)


def _t5() -> Workload:
    import transformers as t

    model = t.T5Model(t.T5Config(use_cache=False))
    return Pick(model, ["input_ids", "decoder_input_ids"], "last_hidden_state"), (_tokens(48), _tokens(12))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "googlenet": lambda: _torchvision("googlenet", 224, aux_logits=False, init_weights=False),
    "inception_v3": lambda: _torchvision("inception_v3", 299, aux_logits=False, init_weights=False),
    "hrnet": lambda: _timm("hrnet_w18_small_v2", 224),
    "resnet50": lambda: _torchvision("resnet50", 224),
    "bert": _bert,
    "llama": _llama,
    "clip": _clip,
    **SAMPLES,
}
# Other families, which nothing in devabs was fitted to. They are reported apart.
UNSEEN: dict[str, Callable[[], Workload]] = {
    "squeezenet": lambda: _torchvision("squeezenet1_1", 224),
    "mobilenet_v3": lambda: _torchvision("mobilenet_v3_large", 224),
    "deit": lambda: _timm("deit_small_patch16_224", 224),
    "gpt2": _gpt2,
    "t5": _t5,
}


def build(name: str, device: torch.device, dtype: torch.dtype) -> Workload:
    return for_inference(made(name, WORKLOADS | UNSEEN), device, dtype)
