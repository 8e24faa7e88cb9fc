"""The formats of microscopes and medical scanners, whose libraries are in the `microscopy` extra."""
