"""Learned likelihoods as PyMC distributions, written in PyTensor."""
