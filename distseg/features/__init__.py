"""The features that are clustered, if they are not the bands as they are."""
