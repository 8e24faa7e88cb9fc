"""The kinds of storage that outputs are published to: a file system, and S3."""
