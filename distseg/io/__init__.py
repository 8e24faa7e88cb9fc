"""Reading sources and writing files."""
