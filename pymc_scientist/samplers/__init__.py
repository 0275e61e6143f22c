"""Drawing from a posterior: by tempering a likelihood, or by accepting simulations."""
