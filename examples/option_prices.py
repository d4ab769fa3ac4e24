"""Finance: price call options at many strikes, by simulating paths of the share price.

A recurrence along each path, and a sum over the paths. The random numbers are those that numba would draw.
The check is the formula of Black and Scholes.
"""

import math
from statistics import NormalDist

import numpy as np

import polyacc

SPOT, RATE, VOLATILITY, YEARS = 100.0, 0.03, 0.2, 1.0


@polyacc.jit
def simulate(paths, steps, strikes):
    np.random.seed(0)
    dt = YEARS / steps
    payoffs = np.zeros(len(strikes))
    for _ in range(paths):
        share = SPOT
        for _ in range(steps):
            share *= math.exp((RATE - VOLATILITY**2 / 2) * dt + VOLATILITY * math.sqrt(dt) * np.random.normal())
        for k, strike in enumerate(strikes):
            payoffs[k] += max(share - strike, 0.0)
    return math.exp(-RATE * YEARS) * payoffs / paths


def black_scholes(strike):
    spread, cdf = VOLATILITY * math.sqrt(YEARS), NormalDist().cdf
    d = (math.log(SPOT / strike) + RATE * YEARS) / spread + spread / 2
    return SPOT * cdf(d) - strike * math.exp(-RATE * YEARS) * cdf(d - spread)


def main(paths=200_000, steps=52):
    strikes = np.linspace(80, 120, 9)

    prices = simulate(paths, steps, strikes)

    expected = [black_scholes(strike) for strike in strikes]
    standard_error = SPOT * VOLATILITY * math.sqrt(YEARS / paths)
    np.testing.assert_allclose(prices, expected, atol=3 * standard_error)
    print(f"At the money, the option is worth {prices[4]:.2f}. The formula gives {expected[4]:.2f}.")
    print("simulate ran on", dict(simulate.stats.calls))


if __name__ == "__main__":
    main()
