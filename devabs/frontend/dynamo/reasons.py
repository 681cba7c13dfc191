"""Puts Dynamo's reasons for a graph break or a second compile in the user's terms."""

import re
import sysconfig
from collections.abc import Sequence
from traceback import FrameSummary
from typing import NamedTuple

from devabs.report.fallbacks import Advice

_LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_FIXED_SIZE = (
    "A Python loop over a size fixes it, as does dynamic=False. Compile the loop's body, or pad to a few sizes."
)
_IN_A_LIBRARY = "That is a library's code. Call it outside the compiled function, or with arguments that avoid this."
_BREAKS = {
    r"DataLoader": Advice("Compile the step, and keep the loop outside.", what="it iterates over a DataLoader"),
    r"pack_padded_sequence|pad_packed_sequence": Advice(
        "Pass the padded batch, and mask the results.", what="it packs sequences, whose lengths Python reads"
    ),
    r"generic_jump|Data.dependent branch": Advice(
        "Use torch.where or torch.cond, or decide outside the compiled function.",
        what="Python branches on a tensor's value",
    ),
    r"Tensor\.(item|tolist|numpy)|Data dependent operator": Advice(
        "Keep it a tensor, return it, and read it after the call.", what="Python reads a tensor's value"
    ),
    r"Dynamic shape operator|dynamic slicing": Advice(
        "Keep the size fixed, and mask with torch.where or a multiplication.",
        what="the size of a result depends on a tensor's values",
    ),
    r"a logger's call": Advice("Put that call last, after any backward and step.", what="it logs"),
    r"`print`|logging\.Logger|time function|`time\.": Advice(
        "Return the values, and do that after the call.", what="it prints, logs or reads the clock"
    ),
    r"autograd\.grad": Advice(
        "Keep the forward and that call in one graph, with no hook or custom backward before it and no break after it.",
        what="it calls torch.autograd.grad where that cannot join the graph",
    ),
    r"compiler\.disable": Advice(
        "Call that function outside the compiled one.", what="it calls a function under torch.compiler.disable"
    ),
    r"[Rr]ecompile.?[Ll]imit": Advice(
        "Remove the cause of the recompiles, or raise torch._dynamo.config.recompile_limit.",
        what="it has been compiled as often as Dynamo allows",
    ),
}


def headline(reason: str) -> str:
    explanation = re.search(r"Explanation: (.*)", reason)
    return reason.strip().partition("\n")[0] + (f" ({explanation[1].strip()})" if explanation else "")


def line_of(stack: Sequence[FrameSummary]) -> str:
    """Return the innermost line that is the user's own, or else the innermost."""
    frame = next((each for each in reversed(stack) if not each.filename.startswith(_LIBRARIES)), stack[-1])
    return f"{frame.filename}:{frame.lineno}" + (f" (`{frame.line}`)" if frame.line else "")


def advice_on(reason: str, stack: Sequence[FrameSummary]) -> Advice:
    stack = [each for each in stack if "polyfills" not in each.filename] or stack  # These stand in for built-ins.
    advice = next((advice for pattern, advice in _BREAKS.items() if re.search(pattern, reason)), None)
    if not advice:
        skipped = re.search(r"marked as skipped.*?(`.*?`)", reason)
        called = skipped and re.sub(r"pybind11_\w+\.|\.(?=`)", "", skipped[1])
        advice = Advice(
            what=f"it calls {called}, which Dynamo does not trace" if called else reason.removeprefix("devabs: ")
        )
    if stack[-1].filename.startswith(_LIBRARIES):
        advice = advice._replace(what=f"{advice.what}, inside {_named(stack[-1])}", remedy=_IN_A_LIBRARY)
    return advice._replace(where=line_of(stack))


def advice_on_frame(reason: str, start: FrameSummary) -> Advice:
    """This is for a frame that Dynamo has given up on, as it does after a graph break in a loop."""
    advice = advice_on(reason, [start])
    what, remedy = f"{_named(start)} runs in eager, because {advice.what}", "If it has a loop, compile the loop's body."
    return advice._replace(what=what, remedy=advice.remedy or remedy)


def _named(frame: FrameSummary) -> str:
    return re.sub(r"torch_dynamo_resume_in_(.*?)_at_\d+.*", r"the rest of \1", frame.name)


class Change(NamedTuple):
    """What a guard has found to differ."""

    subject: str
    remedy: str = ""


def as_written(source: str) -> str:
    """Spell Dynamo's name for a value as the program would."""
    source = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", source)
    source = re.sub(r"G\['__import_(\w+)'\]", lambda found: found[1].replace("_dot_", "."), source)
    return re.sub(r"\b[GL]\['(\w+)'\]", r"\1", source)


def change_in(failure: str) -> Change:
    guard = as_written(re.sub(r"^[\d/_]+: |\s+#.*|\n.*", "", failure, flags=re.S))
    if found := re.match(r"tensor '(.*)' (size|stride) mismatch at index (\d+)", guard):
        subject = f"{found[1]}.{found[2]}({found[3]})"
        return Change(subject, _FIXED_SIZE)
    if found := re.match(r"tensor '(.*)' (\w+) mismatch", guard):
        return Change(f"the {found[2]} of {found[1]}", "Convert it before the call.")
    if found := re.match(r"___check_(?:obj|type)_id\((.*?), \d+\)|(.*)\.__code__", guard):
        return Change(found[1] or found[2], "Make that object once, and use it in each call.")
    return Change(re.split(r" == | is | != ", guard.removeprefix("not "))[0])
