"""Opens any source as a `Raster`."""
