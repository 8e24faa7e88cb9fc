"""Runs on a `distributed` cluster."""
