import pymc_scientist as pms


@pms.register("kernel_abc", needs="simulator")
def kernel_abc(problem, *, rng, simulations=1000, width=0.1):
    """Prior draws, weighted by a Gaussian kernel of their distance from the data."""
    theta = problem.sample_prior(simulations, rng)
    gap = (problem.simulate(theta) - problem.observed) / width
    return pms.Draws(theta, log_weights=-0.5 * (gap**2).sum(1))
