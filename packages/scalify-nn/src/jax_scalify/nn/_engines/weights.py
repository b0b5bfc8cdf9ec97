"""One weight of another tool's checkpoint, from its codes, its scale and any other parts."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np

from jax_scalify import ScaledArray
from jax_scalify.internal import blocks as geometry
from jax_scalify.nn._engines import scales
from jax_scalify.nn._engines.settings import Settings
from jax_scalify.nn._files import packing
from jax_scalify.nn._files.container import DTYPES, RECIPROCAL_KEY, Source, Tensor
from jax_scalify.nn._files.pending import Pending

E2M1 = DTYPES["F4"]
INT4 = np.dtype(jnp.int4)
INT8 = np.dtype(np.int8)
# The suffixes of the tensors that may belong to a weight, beside its codes and its scale.
PARTS = ("_global_scale", "_scale_2", "_shape", "_zero_point", "_g_idx")
# ModelOpt's suffix for the scale of fused experts, whose parameter is not called `weight`.
FUSED_SCALE = "_weight_scale"
_WIDE_NVFP4_GROUP = 32


def is_fp8(dtype: np.dtype) -> bool:
    return dtype.name.startswith("float8") and dtype != scales.E8M0


def unreadable(source: Source, what: str) -> ValueError:
    return ValueError(
        f"{source.path} has {what}, which load cannot read as a ScaledArray. Use a checkpoint in "
        "a layout of docs/file-formats.md, or call load(path, raw=True) for the tensors as they "
        "are stored."
    )


def check_understood(source: Source, settings: Settings, is_fp8: bool = True) -> None:
    """Refuse weights under a setting that may change what they mean."""
    if settings.unknown:
        raise unreadable(source, f"weights under the quantization setting {settings.unknown}")
    if settings.fp8_only and not is_fp8:
        raise unreadable(source, f"weights of the method {settings.fp8_only!r} that are not FP8")


def incomplete(source: Source, what: str) -> ValueError:
    return ValueError(
        f"{source.path} has {what}. If it is one shard of several, load its folder or its index."
    )


@dataclass
class Weight:
    """The reader of one quantized weight.

    Attributes:
        name: The weight's name.
        used: Gathers the names of the tensors that `read` has made part of the ScaledArray.
    """

    name: str
    codes: Tensor
    scale: Tensor
    source: Source
    settings: Settings
    used: set[str] = field(default_factory=set)

    @property
    def _is_fused(self) -> bool:
        return self.scale.name == self.name + FUSED_SCALE

    @property
    def _stem(self) -> str:
        """What the names of its parts start with."""
        if self._is_fused:
            return f"{self.name}_weight"
        return self.name

    def read(self) -> ScaledArray:
        """The weight, with a `Pending` for its data and for each scale."""
        self.used |= {self.codes.name, self.scale.name}
        x = self._by_format()
        self._check_symmetric()
        self._check_order(x)
        for suffix in ("_global_scale", "_scale_2", "_codebook"):
            other = self._stem + suffix
            if other in self.source.tensors and other not in self.used:
                raise unreadable(self.source, f"{other!r} beside a weight of {self.codes.dtype}")
        return x

    def _by_format(self) -> ScaledArray:
        codes = self.codes
        check_understood(self.source, self.settings, is_fp8(codes.dtype))
        smoothing = self._stem.removesuffix("weight") + "pre_quant_scale"
        if smoothing in self.source.tensors:
            what = f"a weight whose inputs are first multiplied by {smoothing!r}"
            raise unreadable(self.source, what)
        if self._is_fused and len(codes.shape) == 3 and len(self.scale.shape) == 2:
            what = f"fused experts whose scales {self.scale.name!r} may run along either axis"
            raise unreadable(self.source, what)
        if is_fp8(codes.dtype):
            return scales.scaled(codes.pending(), self.scale, self.settings)
        if codes.dtype == np.int32 and codes.name.endswith("_packed"):
            return self._packed_integers()
        fp4 = self._fp4()
        if fp4 is not None:
            return fp4
        if codes.dtype == INT8 and codes.name == self.name:
            return scales.scaled(codes.pending(), self.scale, self.settings)
        scale = f"{self.scale.dtype}{list(self.scale.shape)}"
        what = f"{codes.name!r} as {codes.dtype}{list(codes.shape)} under scales of {scale}"
        raise unreadable(self.source, what)

    def _take(self, suffix: str) -> Tensor | None:
        self.used.add(self._stem + suffix)
        return self.source.tensors.get(self._stem + suffix)

    def _fp4(self) -> ScaledArray | None:
        """The weight as MXFP4 or NVFP4, or None if it is neither."""
        codes, scale = self.codes, self.scale
        data = _as_fp4(codes)
        if data is None:
            return None
        may_be_exponents = scale.dtype in (np.uint8, scales.E8M0)
        if may_be_exponents and scales.has_groups(data.shape, scale, scales.MX_GROUP):
            # DeepSeek-V4 holds pairs of FP4 in int8, so the scales tell them from integers.
            if codes.dtype == INT8 and scales.has_groups(codes.shape, scale, scales.MX_GROUP):
                return None
            mxfp4 = Settings(blocks=((1, scales.MX_GROUP),), exponents=True)
            return scales.scaled(data, scale, mxfp4)
        if scale.dtype != scales.E4M3 or codes.dtype == INT8:
            return None
        divisor = self._take("_global_scale")
        outer = divisor or self._take("_scale_2")
        if outer is None:
            what = f"the NVFP4 weight {codes.name!r} without its global scale"
            raise incomplete(self.source, what)
        hint = self.source.metadata.get(RECIPROCAL_KEY + outer.name)
        lengths = [scales.NVFP4_GROUP]
        if not self.settings.groups or _WIDE_NVFP4_GROUP in self.settings.groups:
            lengths.append(_WIDE_NVFP4_GROUP)
        tiles = tuple((1, length) for length in lengths)
        if self._is_fused and len(codes.shape) > 1 and codes.shape[-1:] == scale.shape[-1:]:
            # These experts are (inputs, outputs), and their pairs and groups run along the inputs.
            data = _pairs_in_columns(codes)
            tiles = tuple((length, 1) for length in lengths)
        return scales.doubly_scaled(data, scale, outer, tiles, divisor is not None, hint)

    def _packed_integers(self) -> ScaledArray:
        """The weight from integers of 4 or 8 bits that are packed into int32."""
        stated = self._take("_shape")
        if stated is None:
            what = f"the packed weight {self.codes.name!r} without its shape"
            raise incomplete(self.source, what)
        shape = tuple(int(n) for n in stated.read().ravel())
        bits = self._bits_per_entry(shape)

        def read() -> np.ndarray:
            return packing.unpack_words(self.codes.read(), bits, shape[-1])

        points = self._zero_points(bits)
        if points is not None:
            # Less its zero point, a code of four bits needs five, so it is held in int8.
            blocks = scales.layout(shape, self.scale, self.settings.blocks)
            data = Pending(_less(read, points, geometry.normalize(blocks, shape)), INT8, shape)
        elif bits == 4:
            data = Pending(lambda: read().astype(INT4), INT4, shape)
        else:
            data = Pending(read, INT8, shape)
        return scales.scaled(data, self.scale, self.settings)

    def _bits_per_entry(self, shape: tuple[int, ...]) -> int:
        fitting = []
        if len(shape) >= 2:
            for bits in (4, 8):
                words = packing.ceil_div(shape[-1] * bits, 32)
                if self.codes.shape == (*shape[:-1], words):
                    fitting.append(bits)
        if len(fitting) > 1:  # A row of up to four entries takes one word at either width.
            fitting = [bits for bits in fitting if bits in self.settings.bits]
        if len(fitting) != 1:
            what = f"{shape} entries in {self.codes.name!r} at neither 4 nor 8 bits each"
            raise unreadable(self.source, what)
        return fitting[0]

    def _zero_points(self, bits: int) -> np.ndarray | None:
        """The zero point of each block, or None if the codes are symmetric."""
        zero = self._take("_zero_point")
        if zero is None and self.settings.asymmetric:
            what = f"the asymmetric weight {self.codes.name!r} without its zero points"
            raise incomplete(self.source, what)
        if zero is None:
            return None
        grid = self.scale.shape
        points = zero.read()
        if zero.dtype == np.int32 and len(grid) == len(zero.shape) >= 2:
            # Zero points are packed along the outputs.
            points = packing.unpack_words(points.swapaxes(-1, -2), bits, grid[-2]).swapaxes(-1, -2)
        fits_scales = points.shape == grid and points.dtype == INT8
        if not fits_scales or (bits == 4 and ((points < -8) | (points > 7)).any()):
            what = f"zero points {zero.name!r} that do not match their scales"
            raise unreadable(self.source, what)
        if not points.any():
            return None
        if bits == 8:
            raise self._asymmetric(zero)
        return points

    def _check_symmetric(self) -> None:
        module = self.name.removesuffix("weight")
        for name in {f"{self._stem}_zero_point", f"{module}zero_point"} - self.used:
            zero = self.source.tensors.get(name)
            if zero is not None and zero.read().astype(np.float32).any():
                raise self._asymmetric(zero)

    def _asymmetric(self, zero: Tensor) -> ValueError:
        return unreadable(
            self.source,
            f"zero points in {zero.name!r}, and so 8-bit or float codes that are not symmetric",
        )

    def _check_order(self, x: ScaledArray) -> None:
        """Refuse a weight whose groups are not runs of neighbouring columns."""
        index = self._take("_g_idx")
        if index is None:
            return
        groups = index.read()
        if (groups == -1).all():
            return
        length = x.shape[-1]
        if x.block_shape and x.block_shape[-1] > 0:
            length = x.block_shape[-1]
        if not np.array_equal(groups, np.arange(x.shape[-1]) // length):
            raise unreadable(
                self.source,
                f"groups that {index.name!r} scatters over the columns (activation ordering)",
            )


def _as_fp4(codes: Tensor) -> Pending | None:
    """`codes` as E2M1, which a tensor of bytes holds in pairs, or None if they cannot be that."""
    if codes.dtype == E2M1:
        return codes.pending()
    if codes.dtype.itemsize != 1 or not codes.shape:
        return None
    # gpt-oss gives each block an axis of its own.
    axes = 2 if codes.name.endswith("blocks") else 1
    shape = (*codes.shape[:-axes], 2 * int(np.prod(codes.shape[-axes:])))

    def read() -> np.ndarray:
        return packing.unpack_nibbles(codes.read()).view(E2M1).reshape(shape)

    return Pending(read, E2M1, shape)


def _pairs_in_columns(codes: Tensor) -> Pending:
    """Bytes as E2M1, where each holds the entries of two neighbouring rows."""
    *experts, rows, columns = codes.shape

    def read() -> np.ndarray:
        entries = packing.unpack_nibbles(codes.read().swapaxes(-1, -2))
        return np.ascontiguousarray(entries.swapaxes(-1, -2)).view(E2M1)

    return Pending(read, E2M1, (*experts, 2 * rows, columns))


def _less(
    read: Callable[[], np.ndarray], points: np.ndarray, blocks: scales.Blocks
) -> Callable[[], np.ndarray]:
    """A reader of the codes less the zero points of their blocks."""

    def shifted() -> np.ndarray:
        codes = read()
        return codes - np.asarray(geometry.spread(jnp.asarray(points), blocks, codes.shape))

    return shifted
