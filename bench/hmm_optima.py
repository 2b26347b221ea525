"""How often `hmm.fit` with default options finds the best known optimum, on the real series that statsmodels ships.

The best known is the lowest loss of these fits and of one with many more starts. Run `python -m bench.hmm_optima`.
"""

import jax
import numpy as np
from statsmodels.datasets import co2, elnino, macrodata, nile, sunspots

from jaxinfer import hmm

KEYS, THOROUGH, STATES = 10, 2000, (2, 3, 4)
# A loss within this many nats of the best has found it.
NEAR = 0.05


def _series() -> dict[str, np.ndarray]:
    macro = macrodata.load_pandas().data
    growth = 400 * np.log(macro[["realgdp", "realcons", "realinv"]]).diff()[1:]
    series = {
        "US GDP growth": growth.realgdp,
        "US growth of GDP, consumption and investment": growth,
        "US inflation": macro.infl[1:],
        "US unemployment": macro.unemp,
        "Nile flows": nile.load_pandas().data.volume,
        "sunspots": sunspots.load_pandas().data.SUNACTIVITY,
        "El Nino sea temperatures": elnino.load_pandas().data.drop(columns="YEAR").stack(),
        "weekly changes of CO2, with gaps": co2.load_pandas().data.co2.diff(),
    }
    return {name: np.asarray(y, np.float32) for name, y in series.items()}


def main() -> None:
    print(f"| keys of {KEYS} that find the best | {' | '.join(f'K={states}' for states in STATES)} |")
    print("|---|" + "--:|" * len(STATES))
    for name, y in _series().items():
        cells = []
        for states in STATES:
            losses = np.array([hmm.fit(jax.random.key(seed), y, states).loss for seed in range(KEYS)])
            excess = losses - min(*losses, float(hmm.fit(jax.random.key(KEYS), y, states, num_restarts=THOROUGH).loss))
            cells.append(f"{(excess < NEAR).sum()}" + f" (within {excess.max():.1f})" * bool(excess.max() >= NEAR))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
