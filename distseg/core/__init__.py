"""Base types that every layer shares: options, errors, windows, rasters and chunks."""
