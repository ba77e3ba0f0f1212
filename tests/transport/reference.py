"""The barycenter, one row at a time, written to be read. It shares no code with the solver."""

import numpy as np

logsumexp = np.logaddexp.reduce  # on tiny arrays, many times faster than SciPy's


def plain_barycenter(masses, kernels, weights, n_iter, f=None):
    """The Sinkhorn iteration as the manual gives it, on the scalings u and v."""
    v = [np.ones(K.shape[1]) for K in kernels]
    for _ in range(n_iter):
        u = [(mu / (K @ vl)) ** (f or 1) for mu, K, vl in zip(masses, kernels, v, strict=True)]
        q = np.array([K.T @ ul for K, ul in zip(kernels, u, strict=True)])
        if f is None:
            p = np.prod(q ** np.array(weights)[:, None], axis=0)
        else:
            p = (np.array(weights) @ q ** (1 - f)) ** (1 / (1 - f))
        v = (p / q) ** (f or 1)
    return p / p.sum() if f is None else p


def projected_barycenter(masses, costs, reg, weights, n_iter):
    """The balanced barycenter by Bregman projections of whole plans, in the log domain."""
    plans = [-np.asarray(cost, dtype=float) / reg for cost in costs]
    with np.errstate(divide="ignore"):
        log_masses = [np.log(np.asarray(mu, dtype=float)) for mu in masses]
    plans = [plan[np.isfinite(mu)] for plan, mu in zip(plans, log_masses, strict=True)]
    log_masses = [mu[np.isfinite(mu)] for mu in log_masses]
    for _ in range(n_iter):
        plans = [
            plan + (mu - logsumexp(plan, axis=1))[:, None]
            for plan, mu in zip(plans, log_masses, strict=True)
        ]
        marginals = np.array([logsumexp(plan, axis=0) for plan in plans])
        log_p = np.array(weights) @ marginals
        plans = [plan + log_p - m for plan, m in zip(plans, marginals, strict=True)]
    return np.exp(log_p - logsumexp(log_p))
