"""Optics: follow photons through a slab that scatters and absorbs, and tally where they end.

Each photon takes as many steps as chance decides, and adds to a histogram of depths. The checks are that no photon is
lost, and that the share which passes without a collision follows the law of Beer and Lambert.
"""

import math

import numpy as np
from numba import njit, prange

import polyacc

THICKNESS, ALBEDO = 2.0, 0.9
"""In mean free paths, and the chance that a collision scatters."""


@njit
def scattered():
    """The cosine of an isotropic direction."""
    return np.random.uniform(-1.0, 1.0)


@polyacc.jit(parallel=True)
def transport(photons, absorbed, seed):
    np.random.seed(seed)
    reflected = transmitted = direct = 0
    for _ in prange(photons):
        depth, cosine, collisions = 0.0, 1.0, 0
        while True:
            depth += cosine * np.random.exponential()
            if not 0.0 <= depth < THICKNESS or np.random.random() > ALBEDO:
                break
            cosine, collisions = scattered(), collisions + 1
        if depth < 0.0:
            reflected += 1
        elif depth >= THICKNESS:
            transmitted += 1
            direct += collisions == 0
        else:
            absorbed[int(depth / THICKNESS * len(absorbed))] += 1
    return reflected, transmitted, direct


def main(photons=2_000_000, layers=20):
    absorbed = np.zeros(layers, np.int64)

    reflected, transmitted, direct = transport(photons, absorbed, 1)

    assert reflected + transmitted + absorbed.sum() == photons
    np.testing.assert_allclose(direct / photons, math.exp(-THICKNESS), atol=1.5 / math.sqrt(photons))
    print(f"The slab reflects {reflected / photons:.1%} and transmits {transmitted / photons:.1%}.")
    print(f"It absorbs most in layer {absorbed.argmax()} of {layers}.")
    print("transport ran on", dict(transport.stats.calls))


if __name__ == "__main__":
    main()
