"""Hard inputs whose answers were computed in high precision."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxinfer as ji
from tests.latent import oracles
from tests.support import KEY


def renumbered(labels):
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return first.argsort().argsort()[inverse]


def worst_cosine(truth, found):
    truth, found = (m / np.linalg.norm(m, axis=0).clip(1e-30) for m in (np.float64(truth), np.float64(found)))
    return np.abs(truth.T @ found).max(1).min()


def pca(x, count, probe=None, **_):
    if probe is not None:
        kept = jax.value_and_grad(lambda x: ((ji.pca.fit(x, count).params.components @ np.float32(probe)) ** 2).sum())
        return dict(zip(("value", "gradient"), jax.jit(kept)(x), strict=True))
    params = ji.pca.fit(x, count).params
    white = np.cov(ji.pca.transform(params, x, whiten=True).T, bias=True)
    return {"explained_variance": params.explained_variance, "whitened_covariance": white}


def ppca(x, count, **_):
    fit = ji.factor_analysis.fit(x, count, noise="isotropic")
    values = np.linalg.eigvalsh(oracles.factor_cov(fit.params))[::-1]
    return {"explained_variance": values[:count], "noise_variance": values[-1], "log_likelihood": -fit.loss / len(x)}


def fa(x, count, **_):
    fit = ji.factor_analysis.fit(x, count)
    shares = fit.params.noise_variance / x.var(0)
    return {"log_likelihood": -fit.loss / len(x), "uniqueness": shares, "noise_nonnegative": shares.min() >= 0}


def ica(x, count, noise=None, true_sources=None, true_mixing=None, **_):
    params = ji.ica.fit(KEY, x, count, noise=noise).params
    if noise:
        return {"mixing_cosine": worst_cosine(true_mixing, params.mixing), "noise_variance": params.noise_variance}
    sources = ji.ica.transform(params, x)
    assert not params.mixing[:, -1].any() and not sources[:, -1].any()
    error = np.abs(ji.ica.reconstruct(params, sources) - x).max()
    return {"source_correlation": worst_cosine(true_sources, sources), "reconstruction_error": error}


def kmeans(x, count, **_):
    fit = ji.kmeans.fit(KEY, x, count)
    assert np.isfinite(fit.params.centers).all()
    return {"inertia": fit.loss, "labels": renumbered(ji.kmeans.predict(fit.params, x))}


def gmm(x, count, covariance_type, sample_weight=None, **_):
    covariance = {"diag": "diagonal", "full": "full"}[covariance_type]
    params = ji.gmm.fit(KEY, x, count, covariance=covariance, sample_weight=sample_weight).params
    return {
        "positive_definite": np.linalg.eigvalsh(np.float64(params.components.cov)).min() > 0,
        "log_likelihood": np.average(ji.gmm.log_prob(params, x), weights=sample_weight),
        "labels": renumbered(ji.gmm.predict(params, x)),
        "mixing_weights": params.weights,
        "means": params.components.mean,
        "variances": params.components.variance,
    }


@pytest.mark.parametrize("path", sorted((Path(__file__).parent / "cases").glob("*.json")), ids=lambda path: path.stem)
def test_the_known_answer_comes_out(path):
    case = json.loads(path.read_text())
    x, count = np.float32(case["inputs"].pop("x")), case["inputs"].pop("num_components")
    got = {f.__name__: f for f in (pca, ppca, fa, ica, kmeans, gmm)}[path.stem.split("_")[0]](
        x, count, **case["inputs"]
    )
    for name in case["expected"].keys() - {"finite"}:
        expected, tolerance = case["expected"][name], case["tolerance"].get(name, {})
        if name[:4] in ("min_", "max_"):
            assert (got[name[4:]] - expected) * (1 if name[:4] == "max_" else -1) <= tolerance["atol"], name
        else:
            np.testing.assert_allclose(got[name], expected, **tolerance, err_msg=name)
