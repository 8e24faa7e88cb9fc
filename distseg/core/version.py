"""The version of distseg."""

VERSION = "0.3.0"
