"""Colour spaces. Each converts (band, point) values that range from 0 for black to 1 for white."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from distseg.features.base import FloatArray

# Each row of the sRGB to CIE XYZ matrix is divided by the D65 white point of the 2 degree observer.
RGB_TO_XYZ = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
) / np.array([[0.95047], [1.0], [1.08883]])
# The coefficients are those of ITU-R BT.601.
RGB_TO_YCBCR = np.array([[65.481, 128.553, 24.966], [-37.797, -74.203, 112.0], [112.0, -93.786, -18.214]])
YCBCR_OFFSETS: FloatArray = np.array([[16.0], [128.0], [128.0]])
RGB_TO_OHTA = 255 * np.array([[1 / 3, 1 / 3, 1 / 3], [1 / 2, 0, -1 / 2], [-1 / 4, 1 / 2, -1 / 4]])
# The optical densities of each stain in red, green and blue, after Ruifrok and Johnston (2001).
HE_STAINS = {"haematoxylin": (0.65, 0.70, 0.29), "eosin": (0.07, 0.99, 0.11)}
HDAB_STAINS = {"haematoxylin": (0.650, 0.704, 0.286), "DAB": (0.268, 0.570, 0.776)}
MAX_OPTICAL_DENSITY = 10
MIN_LEVEL_COUNT = 255
MAX_LEVEL_COUNT = 2**32


class ColourSpace(NamedTuple):
    convert: Callable[[FloatArray, float], FloatArray]  # The second argument is white in the source's units.
    names: tuple[str, ...]  # Empty if the conversion treats any number of bands separately.
    minimum: tuple[float, ...]  # The bounds of each feature.
    maximum: tuple[float, ...]


def _multiply_by_matrix(matrix: FloatArray, rgb: FloatArray) -> FloatArray:
    """Sum term by term, because a BLAS product may round differently from one column to the next."""
    product: FloatArray = matrix[:, :1] * rgb[0] + matrix[:, 1:2] * rgb[1] + matrix[:, 2:] * rgb[2]
    return product


def _convert_to_lab(rgb: FloatArray, white: float) -> FloatArray:
    xyz = _multiply_by_matrix(RGB_TO_XYZ, np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92))
    x, y, z = np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116)
    return np.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)])


def _convert_to_hsv(rgb: FloatArray, white: float) -> FloatArray:
    """Treat hue as an angle and saturation as a radius, so that the reds on both sides of 0 degrees are close."""
    red, green, blue = rgb
    value = rgb.max(axis=0)
    chroma = value - rgb.min(axis=0)
    divisor = np.where(chroma > 0, chroma, 1)
    sextant = np.select(
        [blue == value, green == value],
        [4 + (red - green) / divisor, 2 + (blue - red) / divisor],
        (green - blue) / divisor,
    )
    angle = sextant * (np.pi / 3)
    saturation = chroma / np.where(value > 0, value, 1)
    return np.stack([saturation * np.cos(angle), saturation * np.sin(angle), value])


def _convert_to_ycbcr(rgb: FloatArray, white: float) -> FloatArray:
    return _multiply_by_matrix(RGB_TO_YCBCR, rgb) + YCBCR_OFFSETS


def _convert_to_ohta(rgb: FloatArray, white: float) -> FloatArray:
    return _multiply_by_matrix(RGB_TO_OHTA, rgb)


def _convert_to_optical_density(values: FloatArray, white: float) -> FloatArray:
    """Raise black by one level, since its density would be infinite."""
    density: FloatArray = -np.log10(np.maximum(values, 1 / min(max(white, MIN_LEVEL_COUNT), MAX_LEVEL_COUNT)))
    return density


def _convert_to_stains(unmixing_matrix: FloatArray, rgb: FloatArray, white: float) -> FloatArray:
    return np.maximum(_multiply_by_matrix(unmixing_matrix, _convert_to_optical_density(rgb, white)), 0)


def _create_stain_space(stains: dict[str, tuple[float, float, float]]) -> ColourSpace:
    """Return the least-squares concentrations of two stains. Density that neither explains is discarded."""
    first, second = np.array(list(stains.values()))
    # Cross products give the rows of the inverse matrix without LAPACK, whose rounding differs between platforms.
    residual = np.cross(first, second)
    matrix = np.array([np.cross(second, residual), np.cross(residual, first)]) / np.square(residual).sum()
    maximum = MAX_OPTICAL_DENSITY * matrix.clip(0).sum(axis=1)
    return ColourSpace(partial(_convert_to_stains, matrix), tuple(stains), (0, 0), tuple(maximum))


COLOUR_SPACES = {
    "lab": ColourSpace(_convert_to_lab, ("L", "a", "b"), (0, -128, -128), (101, 127, 127)),
    "hsv": ColourSpace(_convert_to_hsv, ("S_cos_H", "S_sin_H", "V"), (-1, -1, 0), (1, 1, 1)),
    "ycbcr": ColourSpace(_convert_to_ycbcr, ("Y", "Cb", "Cr"), (16, 16, 16), (235, 240, 240)),
    "ohta": ColourSpace(_convert_to_ohta, ("I1", "I2", "I3"), (0, -127.5, -127.5), (255, 127.5, 127.5)),
    "od": ColourSpace(_convert_to_optical_density, (), (0,), (MAX_OPTICAL_DENSITY,)),
    "he": _create_stain_space(HE_STAINS),
    "hdab": _create_stain_space(HDAB_STAINS),
}
