"""The hooks by which a backend brings kernels of its own, and loads their binaries."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from devabs.overrides.contract import hookspec


class KernelHooks:
    @hookspec
    def own_kernel(
        self, operator: str, calls: Sequence[Sequence[Any]], options: Mapping[str, Any], index: int
    ) -> Callable[..., object] | None:
        """Return a function that does these independent calls faster than torch's libraries, or None.

        With Triton, ``devabs.kernels.choice.choose(operator, calls, options, multiprocessors)`` answers with our
        kernels.

        Each call is a tuple of meta tensors. The function is given one tuple of real ones for each, and fills ``out``
        on the current stream. A ``"product"`` is a matmul: ``(left, right, out)`` or ``(bias, left, right, out)``, as
        in ``mm``, ``bmm`` and ``addmm``. A ``"convolution"`` is ``(image, weight, out)``, with ``stride`` and
        ``padding`` in ``options``. An ``"attention"`` is ``(query, key, value, out)`` or ``(bias, query, key, value,
        out)``, with ``scale`` and ``causal``, as in ``scaled_dot_product_attention`` with ``enable_gqa``. If
        ``options`` has a ``floor``, a score below that counts as minus infinity, as it does in the library's kernel.
        ``"square sums"`` is ``(*tensors, out)``: fill that float32 vector with any numbers that add up to the squares
        of all their elements.

        If you decline attention with one query, it is offered as ``"attention parts"``, with a float32 tensor of
        ``(batch, heads, parts, width + 16)`` in place of ``out``, and then ``"attention sum"``, which is ``(that,
        out)``. What the first leaves there for the second is up to you.

        A ``"product with tail"`` or ``"convolution with tail"`` is one call and its epilogue, the pointwise kernel that
        takes its result. ``options["tail"]`` holds that as two Triton functions, and your function gets a second tuple,
        ``more``, for them. Take ``out`` as ``m`` dense rows of ``n`` columns or channels, and a tile's ``row`` and
        ``column`` as indices of the shapes ``(R, 1)`` and ``(1, C)``. Call ``fetched = fetch(row, column, m, n, more)``
        before a tile's sum, and ``finish(total, fetched, row, column, m, n, out, more)`` in place of its store.

        Each of these after ``"sized "``, as in ``"sized product"``, is a call whose sizes vary, and needs
        ``load_kernel``. Their tensors are stand-ins with ``shape``, ``stride``, ``storage_offset``, ``dtype``, ``dim``,
        ``numel``, ``nbytes``, ``is_contiguous``, ``expand`` and ``[None]``. A size that varies takes ``+ - * // %``,
        and ``size.factor(n)`` is the greatest divisor of ``n`` that always divides it. ``==`` says whether two are
        always equal. ``int`` and ``<`` go by a typical value, so in this hook let them decide speed alone. The function
        gets the stand-ins too, and makes one Triton launch. ``options["pads"]`` says whether the library could do the
        call on padded rows. If not, None means a capture for each size.

        An ``"int8 product"``, also with a tail or heads, is a product whose ``right`` is in int8. If
        ``options["scaled"]``, its first tensor has a factor for each column, which applies before any bias.

        ``"depthwise convolution"`` and ``"grouped convolution"`` are like ``"convolution"``, with or without a tail.

        For a decoder, ``"row stores"`` is ``(index, row, cache)``: store the row at that position of the cache's third
        dimension. ``"extended attention parts"`` has ``index, key, value`` before its last tensor, and must attend as
        if those were stored already. With ``" with heads"`` after either kind of parts or a ``"product"``,
        ``options["heads"]`` has a Triton function ``produce(index, is_stored, more)`` for some of ``left``, ``query``,
        ``key`` and ``value``. Call it in place of loading those flat indices, and have ``is_stored`` true in one block
        for each. ``options["constant"]`` says that no launch of the graph writes a product's ``right``.

        Where training's sizes vary, ``"attention with statistics"`` is first offered as ``(query, key, value)``, with
        ``options["chosen"]`` false. If you take that, you must take it from then on at any size below 2**30 elements,
        also as ``"sized "``, and ``"attention gradients"`` too. Their calls begin with any bias or boolean mask, and
        with two int64 seeds if ``options["dropout"]`` is not 0. The first goes on with ``query, key, value, out,
        statistics``, where you keep a float32 for each query. The second goes on with ``query, key, value, gradient,
        statistics, deltas``, where a delta is a query's sum of ``gradient * out``. It fills the three gradients that
        follow, and the scores' if ``options["of_bias"]``. ``"sized padded rows"`` is ``(source, target)``: copy the
        rows, unless they are there already as ``options["in_place"]`` says, and fill the target's others with zeros.
        Its grid must not depend on their counts.

        Return None for any other operator. If there is a ``kernel_prologue``, the function is one kernel that waits so
        too. If there is a ``load_kernel``, it is also called on the meta tensors, for the binary of its Triton launch.
        """
        return None

    @hookspec
    def compile_subgraph(self, module: Any, examples: Sequence[Any]) -> Callable[..., Sequence[Any]] | None:
        """Compile an FX graph of ATen operators with the vendor's own compiler, or return None to leave it to eager's.

        A backend with this hook does not use Inductor. Each graph is a run of operators that write nothing and use no
        generator, between others that do or that ``runs_eagerly`` names. ``examples`` are fake tensors and sizes. The
        function takes the real ones, launches on the current stream, can be captured, and returns the results in the
        layouts of their nodes' ``meta["val"]``. It must not write its inputs or reuse its results' memory.
        """
        return None

    @hookspec
    def runs_eagerly(self, operator: str) -> bool:
        """Say whether an operator, such as ``"aten::sort"``, must be neither compiled nor captured.

        It is then called between graphs on every call, and the graph around it uses eager's kernels or your subgraphs.
        """
        return False

    @hookspec
    def kernel_prologue(self, index: int) -> str:
        """Return Triton statements that wait until the kernel before has finished, then let the next one start.

        They go at the top of generated kernels. Return ``""`` for a device that cannot do that.
        """
        return ""

    @hookspec
    def start_early(self, stream: Any) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which one kernel, or none, is captured that may start before the stream's last has ended.

        That is programmatic dependent launch. Both kernels begin with the ``kernel_prologue``.
        """
        return contextlib.nullcontext()

    @hookspec
    def load_kernel(self, image: bytes, name: str, sizes: Sequence[int], shared: int, index: int) -> tuple[int, int]:
        """Load a Triton kernel's binary on a device, for good, and return what launches it and its own handle.

        The first is the address of a C function ``int (handle, x, y, z, threads, 1, 1, shared, stream, parameters,
        NULL)`` that returns 0, as ``cuLaunchKernel`` and ``hipModuleLaunchKernel`` are. ``shared`` is the kernel's
        dynamic shared memory, and ``sizes`` are those of its parameters, in bytes. Raise ``OSError`` if it takes
        others.
        """
        raise NotImplementedError

    @hookspec
    def binary_format(self, index: int) -> tuple[str, int] | None:
        """Return which of Triton's files ``load_kernel`` takes, by its suffix, and the threads of a warp on a device.

        The default, None, leaves both to Triton's backend for the device.
        """
        return None
