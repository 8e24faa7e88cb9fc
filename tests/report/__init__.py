"""A package, so that its conftest.py does not shadow the one that other tests import."""
