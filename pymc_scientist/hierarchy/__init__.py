"""Hierarchies behind a black box: learn one group, and sample the real model with gradients."""
