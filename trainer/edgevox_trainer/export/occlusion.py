"""Modules that compute an occlusion map: the change in the logit when each patch of the input is zeroed.

A map is computed in parts, one per call. `BruteForceOcclusion` supports any network. `DifferentialOcclusion`
gives the same result much faster for a `ConvStack`: convolutions are linear and a patch affects few cells
of each layer, so it runs one full forward pass and then propagates only each patch's difference.
"""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from edgevox.schemas.model_card import PATCH_SIZE, OcclusionSpec
from edgevox_trainer.models.base import Network

MAX_PART_FLOPS = 1e9  # About 20 ms on one core.
MAX_PATCHES_PER_PART = 16  # Small networks are memory-bound, so a batch's activations should fit the cache.
KERNEL_SIZE = 3
POOL_SIZE = 2


def build_occlusion_module(network: Network, image: Tensor) -> "BruteForceOcclusion | DifferentialOcclusion":
    """Returns the fastest applicable module. `image` is an output of `prepare_input`, used for its shape."""
    if stack := parse_conv_stack(network.layers, image):
        return DifferentialOcclusion(network, stack, image).eval()
    return BruteForceOcclusion(network, image).eval()


class BruteForceOcclusion(nn.Module):
    """Runs a batch of occluded images through the network's layers."""

    def __init__(self, network: Network, image: Tensor) -> None:
        super().__init__()
        self.network = network
        bands, frames = image.shape[2:]
        self._shape = rows, columns = math.ceil(bands / PATCH_SIZE), math.ceil(frames / PATCH_SIZE)
        with FlopCounterMode(display=False) as counter:
            network.layers(image)
        flops_per_patch = max(counter.get_total_flops(), MAX_PART_FLOPS / MAX_PATCHES_PER_PART)
        part_count = math.ceil(rows * columns / max(int(MAX_PART_FLOPS / flops_per_patch), 1))
        self.settings = OcclusionSpec(method="brute_force", parts=part_count)

        # Part p has the patches p, p + part_count, ..., so each part samples the whole image. The first
        # image of each batch has a negative patch index, and is the unoccluded reference.
        self._patch_offsets = torch.arange(-part_count, rows * columns, part_count, dtype=torch.int32)
        self._part_indices = torch.arange(part_count, dtype=torch.int32)
        row, column = torch.arange(bands) // PATCH_SIZE, torch.arange(frames) // PATCH_SIZE
        self._pixel_patches = (row[:, None] * columns + column).int()

    def forward(self, window: Tensor, ambient: Tensor, part: Tensor) -> Tensor:
        image = self.network.prepare_input(window[None], ambient[None])
        occluded = self._pixel_patches == (self._patch_offsets + part.int())[:, None, None, None]
        logits = self.network.layers(image * (1 - occluded.float()))[:, :1]
        changes = (logits[1:] - logits[:1]) * (self._part_indices == part.int()).float()
        grid: Tensor = changes.flatten()[: math.prod(self._shape)].reshape(self._shape)
        return grid


@dataclass(frozen=True)
class ConvBlock:
    """A 3 x 3 convolution with same padding, optional batch normalisation, ReLU and 2 x 2 max pooling."""

    conv: nn.Conv2d
    norm: nn.BatchNorm2d | None

    def compute_preactivation(self, image: Tensor) -> Tensor:
        output: Tensor = self.norm(self.conv(image)) if self.norm else self.conv(image)
        return output

    def compute_kernel(self) -> Tensor:
        """Returns the linear part of `compute_preactivation`: (outputs, inputs, 3, 3)."""
        if self.norm is None:
            return self.conv.weight
        assert self.norm.running_var is not None
        gains: Tensor = self.norm.weight / (self.norm.running_var + self.norm.eps).sqrt()
        return self.conv.weight * gains.reshape(-1, 1, 1, 1)


@dataclass(frozen=True)
class ConvStack:
    blocks: list[ConvBlock]
    dense: nn.Linear  # Applied to the flattened output of the last block.
    head: list[nn.Module]  # Arbitrary layers after `dense`.

    @property
    def stride(self) -> int:
        """Input pixels per cell of the last block's output, along one axis."""
        return int(POOL_SIZE ** len(self.blocks))


def parse_conv_stack(layers: nn.Module, image: Tensor) -> ConvStack | None:
    """Returns `layers` as a ConvStack whose output cells tile `image`, or None if they are not one."""
    if type(layers) is not nn.Sequential:
        return None
    rest = [layer for layer in layers if not isinstance(layer, nn.Dropout | nn.Dropout2d)]
    blocks: list[ConvBlock] = []
    while True:
        match rest:
            case [nn.Conv2d() as conv, nn.BatchNorm2d() as norm, nn.ReLU(), nn.MaxPool2d() as pool, *rest] | [
                nn.Conv2d() as conv,
                nn.BatchNorm2d() as norm,
                nn.MaxPool2d() as pool,
                nn.ReLU(),
                *rest,
            ]:
                block = ConvBlock(conv, norm)
            case [nn.Conv2d() as conv, nn.ReLU(), nn.MaxPool2d() as pool, *rest]:
                block = ConvBlock(conv, None)
            case [nn.Flatten(), nn.Linear() as dense, *rest]:
                stack = ConvStack(blocks, dense, rest)
                remainders = [stack.stride % PATCH_SIZE, *(size % stack.stride for size in image.shape[2:])]
                return None if any(remainders) else stack
            case _:
                return None
        if not (
            _has_settings(conv, kernel_size=KERNEL_SIZE, stride=1, padding=1, dilation=1, groups=1)
            and conv.padding_mode == "zeros"
            and _has_settings(pool, kernel_size=POOL_SIZE, stride=POOL_SIZE, padding=0, dilation=1)
            and (block.norm is None or _has_settings(block.norm, affine=True, track_running_stats=True))
        ):
            return None
        blocks.append(block)


def _has_settings(layer: nn.Module, **settings: object) -> bool:
    return all(getattr(layer, name) in (value, (value, value)) for name, value in settings.items())


@dataclass(frozen=True)
class Span:
    """The cells that each patch of a part affects, along one axis of a layer."""

    starts: tuple[int, ...]  # By part: the first cell of the first patch, which may be out of bounds.
    size: int  # Cells per patch.
    step: int  # Cells between patches.
    length: int  # Cells in the layer.

    def apply_convolution(self) -> "Span":
        """Returns the span extended by one cell on each side, and aligned to pooling windows."""
        starts = tuple((start - 1) // POOL_SIZE * POOL_SIZE for start in self.starts)
        size = max(old + self.size + 1 - new for old, new in zip(self.starts, starts, strict=True))
        return Span(starts, math.ceil(size / POOL_SIZE) * POOL_SIZE, self.step, self.length)

    def apply_pooling(self) -> "Span":
        starts = tuple(start // POOL_SIZE for start in self.starts)
        return Span(starts, self.size // POOL_SIZE, self.step // POOL_SIZE, self.length // POOL_SIZE)

    @property
    def positions(self) -> Tensor:
        """Cell indices along the axis: (parts, size, patches)."""
        first_patch = torch.tensor(self.starts)[:, None] + torch.arange(self.size)
        return first_patch[:, :, None] + torch.arange(0, self.length, self.step)


class Region:
    """The cells of one layer that each patch affects. Out-of-bounds cells wrap around, and are masked."""

    def __init__(self, rows: Span, columns: Span) -> None:
        self.rows, self.columns = rows, columns
        # Axes: part, row in patch, column in patch, row of patch, column of patch.
        y, x = rows.positions[:, :, None, :, None], columns.positions[:, None, :, None, :]
        self._offsets = (y % rows.length * columns.length).int(), (x % columns.length).int()
        self._in_bounds = (y % rows.length == y).float(), (x % columns.length == x).float()
        self._shape = rows.size * columns.size, y.shape[3] * x.shape[4], -1

    def get_indices(self, part: Tensor) -> Tensor:
        """Returns indices into the flattened layer: (cells * patches,)."""
        y, x = (table.index_select(0, part) for table in self._offsets)
        return (y + x).reshape(-1)

    def select_cells(self, image: Tensor, part: Tensor) -> Tensor:
        """Maps (1, channels, rows, columns) to (cells, patches, channels), a layout for matrix products."""
        return _flatten_cells(image).index_select(0, self.get_indices(part)).reshape(self._shape)

    def get_mask(self, part: Tensor) -> Tensor:
        y, x = (table.index_select(0, part) for table in self._in_bounds)
        return (y * x).reshape(self._shape)


class ToomCookConvolution:
    """The full convolution of each patch's difference, computed as a product of polynomials.

    Both factors are evaluated at one point per output cell, multiplied pointwise, and interpolated.
    For 3 x 3 cells this takes 25 multiplications per pair of channels, where a direct convolution takes 225.
    """

    def __init__(self, source: Region, target: Region) -> None:
        point_count = source.rows.size + KERNEL_SIZE - 1
        cells = _build_vandermonde(point_count, source.rows.size)
        kernel = _build_vandermonde(point_count, KERNEL_SIZE).flip(1)  # Conv2d computes a correlation.
        self._cells_to_points = torch.kron(cells, cells).float()
        self._kernel_to_points = torch.kron(kernel, kernel).float()
        y = _build_interpolation(source.rows, target.rows)
        x = _build_interpolation(source.columns, target.columns)
        self._points_to_cells = (
            torch.einsum("piu,pjv->pijuv", y, x).reshape(len(y), -1, point_count**2).float()
        )

    def __call__(self, difference: Tensor, kernel: Tensor, part: Tensor) -> Tensor:
        outputs, inputs = kernel.shape[:2]
        points, patches = len(self._cells_to_points), difference.shape[1]
        values = (self._cells_to_points @ difference.flatten(1)).reshape(points, patches, inputs)
        kernel_values = self._kernel_to_points @ kernel.permute(2, 3, 1, 0).flatten(0, 1).flatten(1)
        products = values @ kernel_values.reshape(-1, inputs, outputs)
        points_to_cells = self._points_to_cells.index_select(0, part).reshape(-1, points)
        return (points_to_cells @ products.reshape(points, -1)).reshape(-1, patches, outputs)


def _build_vandermonde(point_count: int, term_count: int) -> Tensor:
    """Returns (points, terms). Homogeneous points on a half circle keep its inverse well conditioned."""
    angles = torch.arange(point_count, dtype=torch.float64)[:, None] * math.pi / point_count
    powers = torch.arange(term_count)
    return angles.sin() ** powers * angles.cos() ** powers.flip(0)


def _build_interpolation(source: Span, target: Span) -> Tensor:
    """Returns the matrices from the product's values to the cells of `target`: (parts, cells, points)."""
    point_count = source.size + KERNEL_SIZE - 1
    matrices = torch.zeros(len(source.starts), target.size, point_count, dtype=torch.float64)
    inverse = _build_vandermonde(point_count, point_count).inverse()
    for matrix, start, target_start in zip(matrices, source.starts, target.starts, strict=True):
        matrix[start - 1 - target_start :][:point_count] = inverse
    return matrices


class DifferentialOcclusion(nn.Module):
    """A part has one patch in each output cell of the last block, all at the same offset within the cell."""

    def __init__(self, network: Network, stack: ConvStack, image: Tensor) -> None:
        super().__init__()
        self.network = network
        self._stack = stack
        offsets = list(itertools.product(range(0, stack.stride, PATCH_SIZE), repeat=2))
        self.settings = OcclusionSpec(method="differential", parts=len(offsets))
        side = stack.stride // PATCH_SIZE
        self._part_masks = torch.eye(len(offsets)).reshape(-1, side, 1, side)

        rows, columns = (
            Span(starts, PATCH_SIZE, stack.stride, length)
            for starts, length in zip(zip(*offsets, strict=True), image.shape[2:], strict=True)
        )
        self._patches = source = Region(rows, columns)
        self._stages = []
        for block in stack.blocks:
            convolved = Region(source.rows.apply_convolution(), source.columns.apply_convolution())
            pooled = Region(convolved.rows.apply_pooling(), convolved.columns.apply_pooling())
            self._stages.append((block, ToomCookConvolution(source, convolved), convolved, pooled))
            source = pooled
        self._shape = source.rows.length, source.columns.length

        # In the last block each patch affects its cell and the eight neighbours. So each cell's slice of the
        # dense weights is applied to nine differences and to the cell's unoccluded value.
        indices = source.get_indices(torch.zeros(1, dtype=torch.int32))
        cell_order = torch.cat([indices, torch.arange(math.prod(self._shape))]).argsort(stable=True)
        self._cell_order, self._patch_order = cell_order.int(), cell_order.argsort().int()

    def forward(self, window: Tensor, ambient: Tensor, part: Tensor) -> Tensor:
        part = part.int()
        image = self.network.prepare_input(window[None], ambient[None])
        difference = -self._patches.select_cells(image, part)
        for block, convolve, convolved, pooled in self._stages:
            preactivation = block.compute_preactivation(image)
            image = nn.functional.max_pool2d(preactivation, POOL_SIZE).relu()
            occluded = convolved.select_cells(preactivation, part)
            occluded = occluded + convolve(difference, block.compute_kernel(), part)
            before = pooled.select_cells(image, part)
            after = _pool_cells(occluded, convolved.rows.size).reshape(before.shape).relu()
            difference = (after - before) * pooled.get_mask(part)
        scores = self._apply_dense(difference, _flatten_cells(image))
        for layer in self._stack.head:
            scores = layer(scores)
        rows, columns = self._shape
        changes = (scores[1:, :1] - scores[:1, :1]).reshape(rows, 1, columns, 1)
        mask = self._part_masks.index_select(0, part)
        return (changes * mask).reshape(rows * mask.shape[1], -1)

    def _apply_dense(self, difference: Tensor, unoccluded: Tensor) -> Tensor:
        """Returns the dense layer's output for the unoccluded image, and then for each occluded one."""
        dense, (cells, channels) = self._stack.dense, unoccluded.shape
        weights = dense.weight.reshape(-1, channels, cells).permute(2, 0, 1)
        inputs = torch.cat([difference.reshape(-1, channels), unoccluded]).index_select(0, self._cell_order)
        # With the weights as the left operand, ONNX Runtime streams them from memory without repacking.
        outputs = weights @ inputs.reshape(cells, -1, channels).transpose(1, 2)
        outputs = outputs.transpose(1, 2).reshape(-1, dense.out_features)
        outputs = outputs.index_select(0, self._patch_order).reshape(-1, cells, dense.out_features)
        reference = _sum_first_axis(outputs[-1])[None]
        if dense.bias is not None:
            reference = reference + dense.bias
        return torch.cat([reference, reference + _sum_first_axis(outputs[:-1])])


def _pool_cells(cells: Tensor, side: int) -> Tensor:
    """Applies max pooling to a flattened square: (side * side, ...) to (pooling windows, remaining axes)."""
    count = side // POOL_SIZE
    return cells.reshape(count, POOL_SIZE, -1).amax(1).reshape(count**2, POOL_SIZE, -1).amax(1)


def _sum_first_axis(values: Tensor) -> Tensor:
    """Uses a matrix product, which ONNX Runtime computes faster than ReduceSum."""
    return (torch.ones(1, len(values)) @ values.flatten(1)).reshape(values.shape[1:])


def _flatten_cells(image: Tensor) -> Tensor:
    """Maps (1, channels, rows, columns) to (cells, channels)."""
    return image.permute(0, 2, 3, 1).reshape(-1, image.shape[1])
