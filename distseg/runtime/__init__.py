"""Where and how work runs: executors, clusters and the memory plan."""
