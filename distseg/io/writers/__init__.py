"""Writes a `LazyRaster` in each output format."""
