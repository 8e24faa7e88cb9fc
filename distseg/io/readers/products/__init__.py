"""Satellite products as they are delivered: Sentinel-2, Landsat Collection 2 and STAC Items."""
