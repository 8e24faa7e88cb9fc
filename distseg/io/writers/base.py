"""The interface of output formats."""

from abc import ABC, abstractmethod

from distseg.core.errors import InputError, format_option
from distseg.core.paths import OutputPath
from distseg.core.raster import STACK_AXES, Raster
from distseg.io.destinations.base import PendingOutput
from distseg.scan.context import RunContext, States
from distseg.scan.lazy_raster import LazyRaster


class RasterWriter(ABC):
    """Writes a lazy raster in one format, without holding more than a few chunks of it."""

    suffixes: tuple[str, ...]
    stack_axes: tuple[str, ...] = STACK_AXES  # The axes that the format holds besides y and x.

    def validate_target(self, path: OutputPath, raster: Raster) -> None:
        """Raise `InputError` if the format cannot hold a raster of this shape. It is called before the fit."""
        if axes := [axis for axis in raster.stack_axes if axis not in self.stack_axes]:
            raise InputError(
                f"{path} cannot hold the planes along {' and '.join(axes)} of {raster.name}; end the name with "
                f".ome.tif or another suffix for stacks, or take one plane with "
                f"{format_option('select', ','.join(f'{axis}=0' for axis in axes))}."
            )

    @abstractmethod
    def write_raster(self, raster: LazyRaster, output: PendingOutput, context: RunContext) -> States:
        """Compute `raster` once, write it to `output`, and return the states of its accumulators.

        Only the client can reach ``output.path``. The workers write through `run_writing_pass`.
        """
