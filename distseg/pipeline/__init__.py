"""The path from a source to its outputs."""
