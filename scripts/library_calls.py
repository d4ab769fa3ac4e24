"""Typical calls of libraries that are built on numba, for `check_libraries.py`.

Each function imports its library, makes the inputs, and returns the calls by name. They are sized so that the heavy
loops are worth more than numba's loops under `target="auto"`. Every call can be repeated, and gives the same again.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

Calls = dict[str, Callable[[], Any]]


def _random() -> np.random.Generator:
    return np.random.default_rng(0)


def _stumpy() -> Calls:
    import stumpy

    walk = _random().normal(size=200_000).cumsum()
    return {
        "stump, 400 points": lambda: stumpy.stump(walk[:400], 20).astype(float),
        "stump": lambda: stumpy.stump(walk[:6000], 50).astype(float),
        "aamp": lambda: stumpy.aamp(walk[:4000], 50).astype(float),
        "mass": lambda: stumpy.mass(walk[:100] * 2 + np.sin(np.arange(100)), walk),
        "mstump": lambda: stumpy.mstump(walk[:3000].reshape(3, -1), 30),
    }


def _pandas() -> Calls:
    import pandas as pd

    random = _random()
    frame = pd.DataFrame(random.normal(size=(300_000, 4))).mask(random.random((300_000, 4)) < 0.01)
    groups = frame.groupby(random.integers(0, 1000, len(frame)))

    def mean_square(window: Any) -> Any:
        return np.sum(window * window) / len(window)

    return {
        "rolling.mean": lambda: frame.rolling(50, min_periods=10).mean(engine="numba"),
        "rolling.var": lambda: frame.rolling(50, min_periods=10).var(engine="numba"),
        "rolling.apply": lambda: frame[0].rolling(50).apply(mean_square, raw=True, engine="numba"),
        "expanding.sum": lambda: frame.expanding().sum(engine="numba"),
        "groupby.sum": lambda: groups.sum(engine="numba"),
    }


def _xarray_spatial() -> Calls:
    import xarray as xr
    import xrspatial
    from xrspatial import convolution, focal, multispectral

    def raster(values: Any) -> Any:
        axes = {"y": np.arange(values.shape[0], dtype=float), "x": np.arange(values.shape[1], dtype=float)}
        return xr.DataArray(values, axes, ("y", "x"), attrs={"res": (1.0, 1.0)})

    random = _random()
    terrain = raster(random.normal(size=(1200, 1200)).cumsum(0).cumsum(1).astype(np.float32) / 30)
    infrared, red = (raster(random.uniform(0.1, 1, (1200, 1200)).astype(np.float32)) for _ in range(2))
    disc = convolution.circle_kernel(1, 1, 3)
    return {
        "slope": lambda: xrspatial.slope(terrain),
        "aspect": lambda: xrspatial.aspect(terrain),
        "curvature": lambda: xrspatial.curvature(terrain),
        "ndvi": lambda: multispectral.ndvi(infrared, red),
        "convolution_2d": lambda: convolution.convolution_2d(red, disc),
        "focal.mean": lambda: focal.mean(red),
    }


def _quantecon() -> Calls:
    import quantecon

    incomes = _random().lognormal(size=500_000)
    chain = quantecon.markov.random_markov_chain(400, random_state=0)
    problem = quantecon.markov.random_discrete_dp(300, 20, 0.95, sa_pair=True, random_state=0)
    return {
        "gini_coefficient": lambda: quantecon.gini_coefficient(incomes[:6000]),
        "lorenz_curve": lambda: quantecon.lorenz_curve(incomes),
        "gth_solve": lambda: quantecon.gth_solve(chain.P),
        "tauchen": lambda: quantecon.tauchen(600, 0.9, 0.1).P,
        "MarkovChain.simulate": lambda: chain.simulate(300_000, init=0, random_state=0),
        "DiscreteDP.solve": lambda: problem.solve("value_iteration", max_iter=100).v,
    }


def _librosa() -> Calls:
    import librosa

    random, time = _random(), np.arange(10 * 22050) / 22050
    sound = np.sin(2 * np.pi * (220 + 20 * time) * time) * (time % 0.5 < 0.3) + 0.05 * random.normal(size=len(time))
    spectrum, features = librosa.stft(sound), random.random((2, 12, 900))
    likelihoods, transitions = random.random((200, 1500)), librosa.sequence.transition_local(200, 21)
    return {
        "istft": lambda: librosa.istft(spectrum),
        "lpc": lambda: librosa.lpc(sound, order=16),
        "yin": lambda: librosa.yin(sound, fmin=100, fmax=1000),
        "sequence.dtw": lambda: librosa.sequence.dtw(*features),
        "sequence.viterbi": lambda: librosa.sequence.viterbi(likelihoods, transitions, return_logp=True),
    }


def _umap() -> Calls:
    import umap
    from umap import distances, umap_

    points = _random().normal(size=(1500, 40)).astype(np.float32)
    return {
        "pairwise_special_metric": lambda: distances.pairwise_special_metric(np.abs(points[:700]), metric="hellinger"),
        "fuzzy_simplicial_set": lambda: umap_.fuzzy_simplicial_set(points, 15, 0, "euclidean")[0].toarray(),
        # The layout is chaotic: a change in the last bit of a distance moves its points. The graph is comparable.
        "UMAP.fit": lambda: (
            umap.UMAP(n_epochs=20, init="random", random_state=0, n_jobs=1).fit(points).graph_.toarray()
        ),
    }


def _py_pde() -> Calls:
    import pde

    def noise(*shape: int) -> Any:
        return pde.ScalarField.random_uniform(pde.UnitGrid(shape, periodic=True), rng=_random())

    def solved(equation: Any, start: Any) -> Callable[[], Any]:
        step = pde.solvers.EulerSolver(equation, backend="numba", adaptive=False).make_stepper(start, dt=0.01)

        def call() -> Any:
            step(state := start.copy(), 0.0, 0.5)
            return state.data

        return call

    plane, volume = noise(1024, 1024), noise(96, 96, 96)
    return {
        "laplace": lambda: plane.laplace("periodic", backend="numba").data,
        "gradient": lambda: volume.gradient("periodic", backend="numba").data,
        "DiffusionPDE": solved(pde.DiffusionPDE(), noise(512, 512)),
        "CahnHilliardPDE": solved(pde.CahnHilliardPDE(), noise(512, 512)),
    }


LIBRARIES: dict[str, Callable[[], Calls]] = {
    "stumpy": _stumpy,
    "pandas": _pandas,
    "xarray-spatial": _xarray_spatial,
    "quantecon": _quantecon,
    "librosa": _librosa,
    "umap-learn": _umap,
    "py-pde": _py_pde,
}
"""By the name that pip knows."""
