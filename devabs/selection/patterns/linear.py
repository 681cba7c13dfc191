"""Matmuls and convolutions."""

from devabs.ir.operands import Buffer, LibraryCall, literal
from devabs.ir.program import Launch
from devabs.ir.statements import Assign
from devabs.selection.patterns.layouts import MATMUL, Call, Layouts, dtype_among, meta_tensor

_MATMULS = {"mm": 2, "bmm": 2, "addmm": 3, "bias_addmm": 3}
_PLAIN = {"alpha": 1, "beta": 1, "dilation": (1, 1), "transposed": False, "output_padding": (0, 0)}


def match(launch: Launch, layouts: Layouts) -> Call | None:
    first, *checks = launch.code
    call = first.value if isinstance(first, Assign) else first
    if not isinstance(call, LibraryCall) or call.function != f"extern_kernels.{launch.name}":
        return None
    keywords = dict(call.kwargs)
    operands, dtype = list(call.args), dtype_among([*call.args, *keywords.values()], layouts)
    if launch.name == "convolution" and len(launch.defines) == 1 and len(operands) == 2:
        operands.append(Buffer(launch.defines[0]))
    elif len(operands) == _MATMULS.get(launch.name) and "out" in keywords and not checks and not launch.defines:
        operands.append(keywords.pop("out"))
    else:
        return None
    options = {key: literal(value) for key, value in keywords.items()}
    groups = options.pop("groups", 1)
    if options.pop("bias", None) is not None or any(options.pop(key, value) != value for key, value in _PLAIN.items()):
        return None
    tensors = tuple(tensor for operand in operands if (tensor := meta_tensor(operand, layouts, dtype)) is not None)
    expected = {"stride", "padding"} if launch.name == "convolution" else set()
    if len(tensors) < len(operands) or options.keys() != expected or ... in options.values():
        return None
    operator = "convolution" if expected else MATMUL
    if groups != 1:
        is_depthwise = all(tensors[n].shape[1] == size for n, size in enumerate((groups, 1, groups)))
        operator = "depthwise convolution" if is_depthwise else "grouped convolution"
    return Call(operator, tuple(operands), tensors, options)
