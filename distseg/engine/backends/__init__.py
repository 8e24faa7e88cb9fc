"""Implementations of the per-partition operations of K-means."""
