"""Puts the updates of a traced training step into its graph, and has the host do the rest around each call."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.source import LocalSource
from torch._guards import TracingContext
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from devabs.frontend.dynamo import consumed_loss
from devabs.frontend.fx import facts
from devabs.frontend.fx.copies import copied_whole
from devabs.frontend.optim import nodes, schedulers
from devabs.frontend.optim.step import Step
from devabs.frontend.recipes import made_by
from devabs.jit.failed_steps import mark_as_harmless

Run = Callable[..., Any]


def is_training(module: GraphModule) -> bool:
    return any(nodes.is_step(node) or node.target is torch.autograd.grad for node in module.graph.nodes)


class Steps:
    """Takes the optimizers and schedulers out of a graph's inputs, and adds what the updates need."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        self._is_changed = is_changed = is_training(module) or any(map(consumed_loss.is_consumed, module.graph.nodes))
        self.module = module = (
            copied_whole(module) if is_changed else module
        )  # Dynamo reads its own, to write the call.
        graph, placeholders = module.graph, module.graph.find_nodes(op="placeholder")
        steps = list(filter(nodes.is_step, graph.nodes))
        self._steps: list[tuple[int, Step | None]] = []  # where the object is among the inputs. None is a scheduler's.
        self._kept = [
            n for n, node in enumerate(placeholders) if not any(map(nodes.is_step, node.users)) or _is_tensor(node)
        ]
        self.inputs = [inputs[position] for position in self._kept]
        weights = {weight for node in steps if node.args[1:] for weight in node.args[1]}  # type: ignore[union-attr]
        self._replaced = [  # These are the weights whose gradients go unread.
            n for n, node in enumerate(placeholders) if node in weights and nodes.OLD_GRADIENT_IS_READ not in node.meta
        ]
        self._is_on_host = all(inputs[position].is_cpu for position in self._replaced)
        self._may_skip, overflows = list[int](), list[Node]()  # The host must know whether a scaler skips these steps.
        for node in steps:
            subject, (step, examples) = node.all_input_nodes[0], node.meta.get(nodes.STEP, (None, []))
            self._steps.append((placeholders.index(subject), step))
            if step and examples:
                self._add_update(node, step, examples)
            if step and node.args[3] is not None and not node.meta[nodes.SKIPS_ON_DEVICE]:
                self._may_skip.append(placeholders.index(subject))
                overflows.append(node.args[3])  # type: ignore[arg-type]
            graph.erase_node(node)
            if not subject.users:
                graph.erase_node(subject)
        output: Any = graph.output_node()
        self._consumed = [position for position, node in enumerate(output.args[0]) if consumed_loss.is_consumed(node)]
        self._count, losses = len(output.args[0]), _unused_losses(graph)
        self._has_more = bool(losses or overflows)
        if is_changed:
            with graph.inserting_before(output):
                results = [
                    graph.call_method("detach", (n,)) if consumed_loss.is_consumed(n) else n for n in output.args[0]
                ]
                output.args = ((*results, *overflows, *(graph.call_method("detach", (loss,)) for loss in losses)),)
            module.recompile()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"module": None, "inputs": []}

    def _add_update(self, node: Any, step: Step, examples: list[torch.Tensor]) -> None:
        graph, (_, weights, grads, found_inf), added = node.graph, node.args, []
        weight = facts.value_of(weights[0])
        is_gathered = all(any("_foreach" in facts.name_of(user) for user in grad.users) for grad in grads)
        are_own = all(grad.target in (torch.empty_like, operator.add) for grad in grads)  # A backward makes them so.
        writes_grads = step.overwrites_gradients or (are_own and (step.is_fused or not is_gathered))
        mode: Any = TracingContext.get().fake_mode
        with graph.inserting_before(next(each for each in graph.nodes if each.op != "placeholder")):
            for like in examples:
                added.append(placeholder := graph.placeholder(f"optimizer_input_{len(self.inputs)}"))
                with mode:
                    fake = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=weight.device)
                placeholder.meta["example_value"], placeholder._dynamo_source = fake, LocalSource(placeholder.name)
                self.inputs.append(fake)

        with graph.inserting_before(node):
            update = graph.call_function(
                _update_of(step, is_gathered, writes_grads), (weights, grads, added, found_inf)
            )
        written = {*weights, *added[1:], *grads * writes_grads}
        update.meta[facts.WRITTEN] = tuple(n for n, each in enumerate(update.all_input_nodes) if each in written)

    def around(self, compiled: Run) -> Run:
        """The host's steps read no tensor, so they come first, in their order. They are undone if anything raises."""
        updates = [(position, step) for position, step in self._steps if step]
        wrote_nothing = getattr(compiled, "wrote_nothing", lambda error: False)

        def run(*given: Any) -> Any:
            args, is_launched = list(map(given.__getitem__, self._kept)), False
            undo: list[Callable[[], object]] = []
            try:
                for position, step in self._steps:
                    if step:
                        args += step.inputs(given[position])
                        undo.append(functools.partial(step.not_taken, given[position]))
                    else:
                        undo.append(schedulers.saved(given[position]))
                        given[position].step()
                # A step on the host may fail and run again in eager. A GPU needs the memory for the new gradients.
                old = [given[position].grad for position in self._replaced] if self._is_on_host else ()
                for position in self._replaced:
                    given[position].grad = None
                is_launched = True
                results = compiled(*args)
            except Exception as error:
                for action in reversed(undo):
                    action()
                if not is_launched or ((self._is_on_host or not self._replaced) and wrote_nothing(error)):
                    for position, grad in zip(self._replaced, old) if is_launched else ():
                        given[position].grad = grad
                    mark_as_harmless(error)
                raise
            skipped = dict(zip(self._may_skip, results[self._count :]))
            for position, step in updates:
                (step.not_taken if skipped.get(position) else step.taken)(given[position])
            if self._consumed or self._has_more:
                results = list(results[: self._count])
                for position in self._consumed:
                    results[position] = consumed_loss.as_in_eager(results[position])
            return results

        return made_by(run, Steps.around, self, compiled) if self._is_changed else compiled


def _update_of(step: Step, is_gathered: bool, writes_grads: bool) -> Run:
    def optimizer_update(weights: Any, grads: Any, inputs: Any, found_inf: Any) -> None:
        # Inductor fuses what follows a foreach operator into a few kernels, in place of one for each weight.
        with torch.no_grad():
            if step.is_fused:
                if writes_grads:  # The 1 is set late, so the second stage stores them, straight into new memory.
                    torch._foreach_mul_(grads, inputs[0][0, 0])
            elif not is_gathered:
                grads = (torch._foreach_mul_ if writes_grads else torch._foreach_mul)(grads, 1)
            step.update(weights, grads, inputs, found_inf)

    return made_by(optimizer_update, _update_of, step, is_gathered, writes_grads)


def _unused_losses(graph: Graph) -> list[Node]:
    """Return the losses that only a backward takes. Dropping one would drop the check of its labels too."""
    backwards = graph.find_nodes(op="call_function", target=torch.autograd.grad)
    used = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in used and node not in backwards:
            used.update(node.all_input_nodes)
    roots = [root for node in backwards for root in tree_leaves(node.args[:1]) if root not in used]
    return [root for root in dict.fromkeys(roots) if not facts.value_of(root).dim()]


def _is_tensor(node: Node) -> bool:
    return isinstance(facts.value_of(node), torch.Tensor)
