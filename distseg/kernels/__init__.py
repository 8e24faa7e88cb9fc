"""Numba kernels that several packages share. They know only NumPy arrays."""
