"""`python -m jaxinfer`: fit, smooth and forecast the Nile flows, then filter a large batch."""

import argparse
import time

import jax
import numpy as np

from jaxinfer import datasets, lgssm

FIRST_YEAR = 1871


def analyse_nile() -> lgssm.Params:
    """Print the local level model of the Nile, and return it."""
    flows = datasets.nile()
    start = lgssm.structural(observation_variance=flows.var(), level_variance=flows.var(), initial_level=flows[0])
    fit = lgssm.fit_em(start, flows, frozen=("initial_mean", "initial_cov", "transition_matrix", "emission_matrix"))
    print(f"Yearly flow of the Nile at Aswan, 1871-1970, in 10^8 m^3: a local level model, by {fit.num_iters} EM steps")
    print(f"  observation variance {float(fit.params.emission_cov[0, 0]):8.1f}  (published: 15099)")
    print(f"  level variance       {float(fit.params.transition_cov[0, 0]):8.1f}  (published: 1469.1)")
    print(f"  log-likelihood       {-float(fit.loss):8.1f}")

    means, covs, *_ = jax.device_get(lgssm.smooth(fit.params, flows))
    print("Smoothed level, with its standard deviation")
    for year in (1871, 1895, 1900, 1970):
        print(f"  {year}  {means[year - FIRST_YEAR, 0]:6.0f} +- {covs[year - FIRST_YEAR, 0, 0] ** 0.5:.0f}")

    future = lgssm.forecast(fit.params, flows, 10).observations
    mean, low, high = jax.device_get((future.mean, *future.interval(0.95)))
    print("Forecast flow, with its 95% interval")
    for ahead in (0, 4, 9):
        year = FIRST_YEAR + len(flows) + ahead
        print(f"  {year}  {mean[ahead, 0]:6.0f}  [{low[ahead, 0]:.0f}, {high[ahead, 0]:.0f}]")
    return fit.params


def filter_batch(params: lgssm.Params, batch: int, length: int) -> None:
    """Print how fast a simulated batch with gaps is filtered."""
    _, y = lgssm.sample(jax.random.key(0), params, length, num_sequences=batch)
    y = jax.device_put(np.where(np.random.default_rng(0).random(y.shape) < 0.1, np.nan, y))
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        result = jax.block_until_ready(lgssm.filter(params, y))
        seconds.append(time.perf_counter() - started)
    best = min(seconds[1:])
    print(f"Filtered {batch:,} simulated series of {length:,} steps, 10% missing, on {jax.devices()[0].device_kind}")
    print(f"  mean log-likelihood  {np.mean(np.asarray(result.log_likelihood)):.1f}")
    print(f"  first call           {seconds[0]:.2f} s, with compilation")
    print(f"  later calls          {best * 1e3:.1f} ms, {batch * length / best / 1e6:.0f} million steps per second")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxinfer", description=__doc__)
    parser.add_argument("--batch", type=int, default=4096, help="the number of series to filter")
    parser.add_argument("--steps", type=int, default=1000, help="their length")
    args = parser.parse_args()
    if min(args.batch, args.steps) < 1:
        parser.error("--batch and --steps must be at least 1")
    filter_batch(analyse_nile(), args.batch, args.steps)


if __name__ == "__main__":
    main()
