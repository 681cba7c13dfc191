"""More workloads for ``suite.py``: a pool to fit kernels on, and a set to judge them by, which is never profiled.

``python benchmarks/architectures.py pool`` or ``judged`` prints their names for that command. None is among its own.
"""

import functools
import random
import sys
from collections.abc import Callable

import torch
from models import Pick, keep_signal

from devabs.bench.workloads import Workload, image

_TIMM = [
    "convnext_atto",
    "convnextv2_femto",
    "efficientnet_b0",
    "efficientnetv2_s",
    "regnety_008",
    "densenet121",
    "ghostnet_100",
    "mobilevit_xs",
    "mobileone_s0",
    "repvgg_a0",
    "resnext50_32x4d",
    "res2net50_26w_4s",
    "dla34",
    "rexnet_100",
    "mnasnet_100",
    "swin_tiny_patch4_window7_224",
    "poolformer_s12",
    "mixer_s16_224",
    "gmlp_ti16_224",
    "pit_ti_224",
    "levit_128s",
    "xcit_nano_12_p16_224",
    "cait_xxs24_224",
    "pvt_v2_b0",
]
_TRANSFORMERS = [
    "albert",
    "distilbert",
    "electra",
    "mobilebert",
    "deberta-v2",
    "mpnet",
    "roformer",
    "opt",
    "gpt_neox",
    "phi",
    "qwen2",
    "gemma",
]
_SMALL = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 8}
POOL = _TIMM + _TRANSFORMERS
# None of these has been profiled. Once one has, all move to the pool, and others take their place.
_FRESH_TIMM = """regnetx_016 mobilenetv2_100 hardcorenas_a tinynet_a edgenext_xx_small fastvit_t8 efficientformer_l1
deit3_small_patch16_224 resmlp_12_224 coat_lite_tiny visformer_tiny selecsls42b gernet_s lcnet_100 inception_next_atto
repvit_m0_9 twins_svt_small seresnet18""".split()  # noqa: SIM905
_FRESH_TRANSFORMERS = "roberta convbert ernie modernbert olmo2 stablelm mistral starcoder2 squeezebert".split()  # noqa: SIM905
# With random weights in bfloat16, RepViT's output hardly depends on its input, so no contender could be checked.
JUDGED = sorted({*random.Random(0).sample(_FRESH_TIMM + _FRESH_TRANSFORMERS, 11)} - {"repvit_m0_9"})


def _build(name: str) -> Workload:
    if name in _TIMM + _FRESH_TIMM:
        import timm

        model = keep_signal(timm.create_model(name))
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear) and not layer.weight.any():  # some heads start at zero
                layer.reset_parameters()
        for weight in model.parameters():
            if weight.dim() == 1 and 0 < weight.abs().max() < 1e-3:  # a layer scale, which would hide the input
                torch.nn.init.constant_(weight, 0.1)
        return model, (image(256 if name == "mobilevit_xs" else 224),)
    import transformers

    stock = transformers.AutoConfig.for_model(name)
    sizes = _SMALL | {"num_key_value_heads": 2, "head_dim": 64} if stock.hidden_size > 1024 else {}
    sizes = {key: value for key, value in (sizes | {"use_cache": False}).items() if hasattr(stock, key)}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **sizes))
    return Pick(model, ["input_ids"], "last_hidden_state"), (torch.randint(3, 1000, (1, 64)),)


def __getattr__(name: str) -> Callable[[], Workload]:
    if name not in POOL + JUDGED:
        raise AttributeError(name)
    return functools.partial(_build, name)


if __name__ == "__main__":
    print(*(f"{__file__}:{name}" for name in {"pool": POOL, "judged": JUDGED}[sys.argv[1]]))
