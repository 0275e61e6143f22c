"""Priors learned from samples."""
