"""How often a default fit is as good as scikit-learn's best of ten starts in float64, on the real data that it ships.

Run `python -m bench.latent_optima`.
"""

import jax
import numpy as np
from sklearn import cluster, datasets, mixture

from jaxinfer import gmm, kmeans

KEYS = 10
# A loss within this share of the peer's is as good.
NEAR = 1e-6


def _cell(x: np.ndarray, model: str, count: int) -> str:
    keys = jax.random.split(jax.random.key(0), KEYS)
    if model == "k-means":
        best = cluster.KMeans(count, n_init=10, random_state=0).fit(x).inertia_
        losses = [kmeans.fit(key, x, count).loss for key in keys]
    else:
        peer = mixture.GaussianMixture(count, covariance_type=model.replace("onal", ""), n_init=10, random_state=0)
        best = -peer.fit(x).score(x) * len(x)
        losses = [gmm.fit(key, x, count, covariance=model).loss for key in keys]
    excess = (np.float64(losses) - best) / abs(best)
    return f"{(excess <= NEAR).sum()}" + f" (within {excess.max():.2%})" * bool(excess.max() > NEAR)


def main() -> None:
    tables = {name: getattr(datasets, f"load_{name}")().data for name in ("iris", "wine", "breast_cancer", "digits")}
    tables["pixels of a photograph"] = datasets.load_sample_image("china.jpg").reshape(-1, 3)[::4] / 255
    models = [("k-means", 4), ("k-means", 16), ("full", 3), ("diagonal", 6)]
    print(f"| keys of {KEYS} that do as well | {' | '.join(f'{model}, K={count}' for model, count in models)} |")
    print("|---|" + "--:|" * len(models))
    for name, x in tables.items():
        print(f"| {name.replace('_', ' ')} | {' | '.join(_cell(x, *model) for model in models)} |", flush=True)


if __name__ == "__main__":
    main()
