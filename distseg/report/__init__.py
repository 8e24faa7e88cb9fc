"""The report, and the compact version that a notebook shows."""
