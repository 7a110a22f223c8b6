"""Convolutions as matrix products. The left matrix is a view of the image's patches, so they are not copied.

Images are [N, H, W, C] here, and filters [F, k, k, C], with any strides.
"""

from typing import NamedTuple

from rlpipe.engine.kernels import foreground
from rlpipe.engine.kernels.pointwise import contiguous, copy, writing
from rlpipe.engine.kernels.products import Matrix, multiply
from rlpipe.engine.plan import Activation, Plan
from rlpipe.engine.views import View


class Window(NamedTuple):
    """Each field has one number for the height and one for the width."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]

    def padded_shape(self, image: View) -> tuple[int, ...]:
        size, height, width, channels = image.shape
        return size, height + 2 * self.padding[0], width + 2 * self.padding[1], channels

    def inside(self, padded: View) -> View:
        for axis, margin in enumerate(self.padding, 1):
            padded = padded.narrow(axis, margin, padded.shape[axis] - 2 * margin)
        return padded

    def patches(self, padded: View) -> View:  # -> [N, H', W', k, k, C]
        (size, *sides, channels), (image, down, along, channel) = padded.shape, padded.strides
        places = [(side - k) // step + 1 for side, k, step in zip(sides, self.kernel, self.stride, strict=True)]
        strides = image, down * self.stride[0], along * self.stride[1], down, along, channel
        return padded.laid_out((size, *places, *self.kernel, channels), strides)


def convolve(
    plan: Plan, out: View, image: View, filters: View, bias: View | None, window: Window, activation: Activation
) -> None:
    weights = _as_rows(plan, filters, filters.shape[0]).permute(1, 0)
    with writing(plan, out) as place:
        bias = bias and contiguous(plan, bias)
        if foreground.is_worthwhile(plan, image, filters.shape[0]):
            image, weights = contiguous(plan, image), contiguous(plan, weights)
            foreground.convolve(plan, place, image, weights, bias, window, activation.rectifies)
        else:
            multiply(plan, Matrix.of(place, 3), _patches(plan, image, window), weights, bias, activation)


def filter_gradient(plan: Plan, out: View, grad: View, image: View, window: Window) -> None:
    """Compute the gradient with respect to the filters. `grad` must be contiguous."""
    count = out.shape[0]
    by_entry = View.new((*out.shape[1:], count))
    if foreground.is_worthwhile(plan, image, count):
        copy(plan, by_entry, 0.0)
        foreground.add_filter_gradient(plan, by_entry, grad, contiguous(plan, image), window)
    else:
        patches = _patches(plan, image, window).transposed()
        multiply(plan, Matrix.of(by_entry, 3), patches, _as_rows(plan, grad, grad.size // count))
    copy(plan, out, by_entry.permute(3, 0, 1, 2))


def image_gradient(plan: Plan, out: View, grad: View, filters: View, window: Window) -> None:
    """Compute the gradient with respect to the image. `grad` must be contiguous.

    There is one matrix product for each row of the filters, and its result is added to that row of every patch.
    """
    is_direct = out.is_contiguous and not any(window.padding)
    padded = out if is_direct else View.new(window.padded_shape(out))
    copy(plan, padded, 0.0)
    patches, weights = window.patches(padded), _as_rows(plan, filters, filters.shape[0])
    length, places = weights.shape[1] // window.kernel[0], grad.shape[1] * grad.shape[2]
    slopes = Matrix.of(grad, 3, plan.density_of(grad))
    for row in range(window.kernel[0]):
        lines = Matrix.of(patches.narrow(3, row, 1), 3)
        multiply(plan, lines, slopes, weights.narrow(1, row * length, length), overlap=places)
    if not is_direct:
        copy(plan, out, window.inside(padded))


def _as_rows(plan: Plan, view: View, rows: int) -> View:
    return contiguous(plan, view).reshape(rows, view.size // rows)


def _patches(plan: Plan, image: View, window: Window) -> Matrix:
    if not any(window.padding):
        return Matrix.of(window.patches(image), 3, plan.density_of(image))
    known, key = plan.derived_from(image), (image, window.padding)
    if key not in known:
        known[key] = View.new(window.padded_shape(image))
        copy(plan, known[key], 0.0)
        copy(plan, window.inside(known[key]), image)
    return Matrix.of(window.patches(known[key]), 3, plan.density_of(image))
