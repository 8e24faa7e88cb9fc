"""Points and centres in, a converged clustering out. Kernels know only NumPy arrays."""
