"""Kernels that read or write at the positions in an index tensor. They check that every index is in range."""

from rlpipe.engine.kernels.grid import over
from rlpipe.engine.native.language import Value, select, when
from rlpipe.engine.native.memory import Pointer
from rlpipe.engine.plan import Plan, Unsupported
from rlpipe.engine.views import View


def gather(plan: Plan, out: View, source: View, axis: int, index: View, wraps: bool = False) -> None:
    """As `torch.gather`, with an `index` that is broadcast to `out`. With `wraps`, -1 is the last entry."""
    if source.is_conjugate:
        raise Unsupported
    extras = source.shape[axis], source.strides[axis], plan.bad_index
    over(plan, _gather, [out], [_at_start(source, axis, out), index], extras, registers=0, cycles=2, wraps=wraps)


def scatter(plan: Plan, out: View, axis: int, index: View, source: View, adds: bool) -> None:
    """As `out.scatter_` or `out.scatter_add_`."""
    if source.is_conjugate or out.is_conjugate:
        raise Unsupported
    source = source.laid_out(index.shape, source.strides) if source.shape else source
    extras = out.shape[axis], out.strides[axis], plan.bad_index
    over(plan, _scatter, [_at_start(out, axis, index)], [source, index], extras, registers=0, is_serial=True, adds=adds)


def _at_start(view: View, axis: int, like: View) -> View:
    """Give the view the shape of `like` and a stride of 0 along `axis`, so that the kernel can add the index itself."""
    return view.laid_out(like.shape, view.narrow(axis, 0, 1, step=0).strides)


def _gather(
    out: Pointer, source: Pointer, index: Pointer, length: Value, stride: Value, bad: Pointer, *, wraps: bool
) -> None:
    place = index.load()
    place = select(place < 0, place + length, place) if wraps else place
    with when(_is_within(place, length, bad)):
        out.store(source[place * stride])


def _scatter(
    out: Pointer, source: Pointer, index: Pointer, length: Value, stride: Value, bad: Pointer, *, adds: bool
) -> None:
    place = index.load()
    with when(_is_within(place, length, bad)):
        out[place * stride] = out[place * stride] + source.load() if adds else source.load()


def _is_within(place: Value, length: Value, bad: Pointer) -> Value:
    is_within = (place >= 0) & (place < length)
    with when(~is_within):
        bad.store(1)
    return is_within
