"""Many scenes: each with its own model, with one shared model, or with a given one."""
