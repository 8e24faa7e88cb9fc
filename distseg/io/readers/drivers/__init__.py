"""One driver for each kind of source."""
