"""Finance: price a call option that is void once the share has fallen to a barrier.

Each path ends early if it is knocked out, so the number of its draws is not known before. A `prange` runs that, and the
same seed gives the same paths on every target. The check is Merton's formula, with the shift of the barrier by which
Broadie, Glasserman and Kou allow for looking only once a step.
"""

import math
from statistics import NormalDist

import numpy as np
from numba import prange

import polyacc

SPOT, STRIKE, BARRIER, RATE, VOLATILITY = 100.0, 100.0, 90.0, 0.03, 0.2


@polyacc.jit(parallel=True)
def price(paths, steps, seed):
    np.random.seed(seed)
    drift, spread = (RATE - VOLATILITY**2 / 2) / steps, VOLATILITY / math.sqrt(steps)
    payoff = 0.0
    for _path in prange(paths):
        share = SPOT
        for _step in range(steps):
            share *= math.exp(drift + spread * np.random.normal())
            if share <= BARRIER:
                break
        else:
            payoff += max(share - STRIKE, 0.0)
    return math.exp(-RATE) * payoff / paths


def plain_call(spot):
    d, cdf = (math.log(spot / STRIKE) + RATE) / VOLATILITY + VOLATILITY / 2, NormalDist().cdf
    return spot * cdf(d) - STRIKE * math.exp(-RATE) * cdf(d - VOLATILITY)


def main(paths=1_000_000, steps=52):
    value = price(paths, steps, 1)

    barrier = BARRIER * math.exp(-0.5826 * VOLATILITY / math.sqrt(steps))
    expected = plain_call(SPOT) - (barrier / SPOT) ** (2 * RATE / VOLATILITY**2 - 1) * plain_call(barrier**2 / SPOT)
    np.testing.assert_allclose(value, expected, atol=0.02 + 3 * SPOT * VOLATILITY / math.sqrt(paths))
    print(f"The option is worth {value:.2f}. The formula gives {expected:.2f}.")
    print("price ran on", dict(price.stats.calls))


if __name__ == "__main__":
    main()
