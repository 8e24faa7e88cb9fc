"""The method: the sweep and the rules for K. It knows neither Dask nor files."""
