"""Filters and statistics of labels."""
