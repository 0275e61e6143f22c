"""Gaussian outputs whose mean and covariance change smoothly with the parameters."""
