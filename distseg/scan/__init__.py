"""Passes over the chunks of a raster."""
