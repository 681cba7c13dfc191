"""What a training step costs in autograd alone: no guards, no kernels, and one new gradient for each parameter.

python benchmarks/training_floor.py moe ranker inception_v3 bert
"""

import functools
import sys
from typing import Any

import torch
from timing import end_to_end, interleaved

from devabs.bench import workloads
from devabs.bench.contenders import Step, as_step


def floor(model: torch.nn.Module, inputs: workloads.Inputs) -> Step:
    gradients = as_step(model, model, train=True)(*inputs)
    parameters = [parameter for parameter in model.parameters() if parameter.grad is not None]

    class Nothing(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *parameters: torch.Tensor) -> torch.Tensor:
            return parameters[0].new_empty(1)

        @staticmethod
        def backward(context: Any, _: torch.Tensor) -> tuple[torch.Tensor, ...]:
            return tuple(torch._foreach_mul(gradients, 1))

    return as_step(lambda *inputs: Nothing.apply(*parameters), model, train=True)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        model, inputs = workloads.build(name, torch.device("cuda"))
        steps = {
            "floor": floor(model, inputs),
            "reduce-overhead": as_step(torch.compile(model, mode="reduce-overhead"), model, True),
        }
        calls = {label: functools.partial(step, *inputs) for label, step in steps.items()}
        print(name, {label: round(taken) for label, taken in interleaved(calls, end_to_end, 80).items()})
