"""The fitted model: its data, its file format and its predictor."""
