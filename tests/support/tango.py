"""Tango's score statistic for paired proportions, by numerical likelihood and not by formula."""

import math

from scipy import optimize, stats

Z_CRITICAL_95 = stats.norm.ppf(0.975)


def compute_tango_z(case_count, gain_count, loss_count, delta):
    """Return the z score for the hypothesis that the pass rate changed by `delta`."""

    def compute_negative_log_likelihood(loss_rate):
        probabilities = loss_rate + delta, loss_rate, 1 - 2 * loss_rate - delta
        counts = gain_count, loss_count, case_count - gain_count - loss_count
        cells = zip(counts, probabilities, strict=True)
        return -sum(count * math.log(probability) for count, probability in cells if count)

    bounds = max(0, -delta), (1 - delta) / 2
    loss_rate = optimize.minimize_scalar(
        compute_negative_log_likelihood, bounds=bounds, options={"xatol": 1e-12}
    ).x
    variance = case_count * (2 * loss_rate + delta - delta**2)
    return (gain_count - loss_count - case_count * delta) / math.sqrt(variance)
