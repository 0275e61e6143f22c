"""Algorithms on arrays. Nothing here knows of PyMC."""
