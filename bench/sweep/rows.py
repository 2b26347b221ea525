"""The rows for models of rows. scikit-learn's models get float32 data and parameters."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg, special, stats

import jaxinfer as ji
from bench.sweep.cases import KEY, Case, Jax, Size, covariances, drawn, fitted, single, with_attributes, with_gaps
from jaxinfer.distributions import DiagonalGaussian, Gaussian


def _table(rng: np.random.Generator, size: Size) -> tuple[np.ndarray, np.ndarray]:
    x = rng.standard_normal(size[:2], np.float32)
    return x, single(x @ rng.normal(size=size.features) + 1 + rng.normal(size=size.rows))


def basis(rng: np.random.Generator, size: Size) -> Iterator[Case]:
    from sklearn.metrics.pairwise import rbf_kernel

    m, (x, _), points = ji.basis, _table(rng, size), single(rng.normal(size=(4 * size.components, size.features)))
    yield Case("polynomial", lambda x: m.polynomial(x, 3), (x,), {"NumPy": lambda: np.hstack([x, x * x, x * x * x])})
    yield Case(
        "rbf", lambda c, x: m.rbf(x, c, 4.0), (points, x), {"scikit-learn": lambda: rbf_kernel(x, points, 1 / 32)}
    )

    def waves() -> Any:
        angles = 2 * np.pi * (x @ points.T)
        return np.hstack([np.sin(angles), np.cos(angles)])

    yield Case("fourier", lambda f, x: m.fourier(x, f), (points, x), {"NumPy": waves})


def linear_regression(rng: np.random.Generator, size: Size) -> Iterator[Case]:
    from sklearn.linear_model import Ridge
    from statsmodels.api import OLS

    m, (x, y), weights = ji.linear_regression, _table(rng, size), single(rng.uniform(0.5, 2, size.rows))
    p, model, design = jax.device_get(m.fit(x, y).params), Ridge(0).fit(x, y), np.insert(np.float64(x), 0, 1, 1)
    spread = np.sqrt(p.noise_variance)
    yield Case("fit", m.fit, (x, y), {"scikit-learn": lambda: Ridge(0).fit(x, y).coef_})
    peers = {"scikit-learn": lambda: Ridge(0).fit(x, y, weights).coef_}
    yield Case("fit, weighted", lambda x, y, w: m.fit(x, y, sample_weight=w), (x, y, weights), peers)
    wide = np.float64(x), np.float64(y)
    yield Case("fit, float64", m.fit, wide, {"scikit-learn": lambda: Ridge(0).fit(*wide).coef_})
    yield Case("predict", m.predict, (p, x), {"scikit-learn": lambda: model.predict(x)})
    yield Case("log_prob", m.log_prob, (p, x, y), {"SciPy": lambda: stats.norm.logpdf(y, model.predict(x), spread)})
    yield drawn("sample", m.sample, (p, x), {"scikit-learn": lambda: rng.normal(model.predict(x), spread)})
    yield Case("standard_errors", m.standard_errors, (p, x, y), {"statsmodels": lambda: OLS(y, design).fit().bse[1:]})


def bayesian_regression(rng: np.random.Generator, size: Size) -> Iterator[Case]:
    from sklearn.linear_model import BayesianRidge

    m, (x, y) = ji.bayesian_regression, _table(rng, size)
    p, model = jax.device_get(m.fit(x, y).params), BayesianRidge()
    model.fit(x, y)
    predict = functools.partial(model.predict, x, return_std=True)
    yield Case("predict", m.predict, (p, x), {"scikit-learn": predict}, size.rows > 1000)
    yield Case(
        "log_prob", m.log_prob, (p, x, y), {"scikit-learn": lambda: stats.norm.logpdf(y, *predict())}, size.rows > 1000
    )
    peers = {"scikit-learn": lambda: BayesianRidge(max_iter=1, compute_score=True).fit(x, y).scores_}
    evidence = functools.partial(m.log_evidence, prior_precision=1.0, noise_variance=1.0)
    yield Case("log_evidence", evidence, (x, y), peers, False)

    def update() -> Any:
        design, old = np.insert(x - p.center, 0, 1, 1), p.chol_precision.T @ p.chol_precision
        precision = old + design.T @ design / p.noise_variance
        errors = y - design @ np.append(p.offset, p.weights)
        return p.weights + np.linalg.solve(precision, design.T @ errors / p.noise_variance)[1:]

    yield Case("update", m.update, (p, x, y), {"NumPy": update})
    peers = {"NumPy": lambda: rng.multivariate_normal(model.coef_, model.sigma_, size.rows, method="cholesky")}
    yield drawn("sample_weights", lambda key, p: m.sample_weights(key, p, size.rows), (p,), peers)


def logistic_regression(rng: np.random.Generator, size: Size) -> Iterator[Case]:
    from sklearn.linear_model import LogisticRegression
    from statsmodels.api import Logit

    m, (x, y) = ji.logistic_regression, _table(rng, size)
    for note, count in ((", softmax", size.components + 1), ("", 2)):
        labels = np.int32(np.argsort(np.argsort(y + 4 * rng.normal(size=size.rows))) * count // size.rows)
        p = jax.device_get(m.fit(x, labels, num_classes=count, prior_precision=1.0).params)
        known = {
            "coef_": np.atleast_2d(p.weights.T),
            "intercept_": np.atleast_1d(p.intercept),
            "classes_": np.arange(count),
        }
        model = with_attributes(LogisticRegression(), **known)
        for ours, theirs in (("decision_function",) * 2, ("predict",) * 2, ("predict_probs", "predict_proba")):
            yield Case(
                ours + note, getattr(m, ours), (p, x), {"scikit-learn": functools.partial(getattr(model, theirs), x)}
            )
        peers = {"scikit-learn": lambda model=model, y=labels: np.log(model.predict_proba(x)[np.arange(len(y)), y])}
        yield Case("log_prob" + note, m.log_prob, (p, x, labels), peers)
        peers = {"scikit-learn": lambda model=model: rng.multinomial(1, np.float64(model.predict_proba(x)) * 0.9999)}
        yield drawn("sample" + note, m.sample, (p, x), peers)
    logit, point = Logit(labels, np.insert(np.float64(x), 0, 1, 1)), np.append(p.intercept, p.weights)
    peers = {"statsmodels": lambda: np.sqrt(np.diag(np.linalg.inv(-logit.hessian(point))))[1:]}
    yield Case("standard_errors", m.standard_errors, (p, x, labels), peers)
    yield Case("posterior", m.posterior, (p, x, labels), peers, False)
    law = jax.device_get(m.posterior(p, x, labels))

    def quadrature() -> Any:
        nodes, weights = map(np.float32, np.polynomial.hermite_e.hermegauss(24))
        spread = np.linalg.norm(law.cov_root[0] + (x - law.mean.center) @ law.cov_root[1:], axis=1)
        probs = special.expit(model.decision_function(x)[:, None] + spread[:, None] * nodes) @ weights / weights.sum()
        return np.stack([1 - probs, probs], 1)

    yield Case("predict_probs of a posterior", m.predict_probs, (law, x), {"NumPy quadrature": quadrature})


def _mixed(rng: np.random.Generator, size: Size) -> tuple[Any, np.ndarray]:
    features, count = size.features, min(size.components, size.features // 2)
    p = single(
        ji.factor_analysis.Params(
            *(
                rng.uniform(0.5, 2, s) * (rng.normal(size=s) if len(s) > 1 else 1)
                for s in ((features,), (features, count), (features,))
            )
        )
    )
    return p, np.asarray(ji.factor_analysis.sample(KEY, p, size.rows)[1])


def pca(rng: np.random.Generator, size: Size) -> Iterator[Case]:
    from sklearn.decomposition import PCA

    m, x, count = ji.pca, _mixed(rng, size)[1], min(size[1:])
    p, model = jax.device_get(m.fit(x, count).params), PCA(count, svd_solver="covariance_eigh")
    yield Case("fit", lambda x: m.fit(x, count), (x,), {"scikit-learn": lambda: model.fit(x).mean_})
    known = with_attributes(PCA(), mean_=p.mean, components_=p.components, explained_variance_=p.explained_variance)
    scores = known.transform(x)
    yield Case("transform", m.transform, (p, x), {"scikit-learn": lambda: known.transform(x)})
    yield Case("reconstruct", m.reconstruct, (p, scores), {"scikit-learn": lambda: known.inverse_transform(scores)})


def factor_analysis(rng: np.random.Generator, size: Size) -> Iterator[Case]:
    from sklearn.decomposition import FactorAnalysis
    from statsmodels.multivariate.factor_rotation import rotate_factors

    m, (p, x) = ji.factor_analysis, _mixed(rng, size)
    model = with_attributes(FactorAnalysis(), mean_=p.mean, components_=p.loadings.T, noise_variance_=p.noise_variance)
    gappy, count = with_gaps(rng, x), p.loadings.shape[1]
    yield Case("log_prob", m.log_prob, (p, x), {"scikit-learn": lambda: model.score_samples(x)})
    yield Case("transform", m.transform, (p, x), {"scikit-learn": lambda: model.transform(x)})
    yield Case("posterior", m.posterior, (p, x), {"scikit-learn, means only": lambda: model.transform(x)})

    def impute(p: Any, x: Any) -> Any:
        precisions = ~jnp.isnan(x) / p.noise_variance
        inner = jnp.einsum("nd,di,dj->nij", precisions, p.loadings, p.loadings) + jnp.eye(count)
        factors = jnp.linalg.solve(inner, ((jnp.nan_to_num(x - p.mean) * precisions) @ p.loadings)[..., None])[..., 0]
        return jnp.where(jnp.isnan(x), p.mean + factors @ p.loadings.T, x)

    yield Case("impute, 10% missing", m.impute, (p, gappy), {"textbook JAX": Jax(impute)})

    def sample() -> Any:
        factors, noise = (rng.standard_normal((size.rows, n), np.float32) for n in (count, size.features))
        return p.mean + factors @ p.loadings.T + noise * np.sqrt(p.noise_variance)

    yield drawn("sample", lambda key, p: m.sample(key, p, size.rows), (p,), {"NumPy": sample})
    yield Case(
        "varimax", m.varimax, (p,), {"statsmodels": lambda: rotate_factors(np.float64(p.loadings), "varimax")}, False
    )
    peers = {"scikit-learn": lambda: FactorAnalysis(count, max_iter=5, tol=0).fit(x).components_}
    yield fitted("fit_em, 5 steps", functools.partial(m.fit_em, max_iters=5, tol=0), (p, x), peers)
    peers = {"scikit-learn, no gaps": lambda: FactorAnalysis(count).fit(np.float64(x[:5000])).components_}
    yield fitted("fit, 10% missing, at most 5,000 rows", lambda x: m.fit(x, count), (gappy[:5000],), peers)


def ica(rng: np.random.Generator, size: Size) -> Iterator[Case]:
    from sklearn.decomposition import FastICA

    m, p = ji.ica, single(ji.ica.Params(rng.normal(size=size.features), covariances(rng, size.features)))
    sources, x = jax.device_get(m.sample(KEY, p, size.rows))
    model = with_attributes(FastICA(), mean_=p.mean, mixing_=p.mixing, components_=np.linalg.inv(p.mixing))
    yield Case("transform", m.transform, (p, x), {"scikit-learn": lambda: model.transform(x)})
    yield Case("reconstruct", m.reconstruct, (p, sources), {"scikit-learn": lambda: model.inverse_transform(sources)})

    def log_prob() -> Any:
        return -np.log(2 * np.cosh(np.pi / 2 * model.transform(x))).sum(1) - np.linalg.slogdet(p.mixing)[1]

    yield Case("log_prob", m.log_prob, (p, x), {"NumPy": log_prob})
    peers = {"SciPy": lambda: stats.hypsecant.rvs(size=x.shape, random_state=rng) @ p.mixing.T + p.mean}
    yield drawn("sample", lambda key, p: m.sample(key, p, size.rows), (p,), peers)


def kmeans(rng: np.random.Generator, size: Size) -> Iterator[Case]:
    import faiss
    from sklearn.cluster import KMeans

    m, (x, _) = ji.kmeans, _table(rng, size)
    model, index = (
        KMeans(size.components, max_iter=2, n_init=1, random_state=0).fit(x),
        faiss.IndexFlatL2(size.features),
    )
    p = m.Params(model.cluster_centers_)
    index.add(p.centers)
    yield Case(
        "predict", m.predict, (p, x), {"scikit-learn": lambda: model.predict(x), "faiss": lambda: index.search(x, 1)[1]}
    )
    yield Case(
        "cost", m.cost, (p, x), {"scikit-learn": lambda: -model.score(x), "faiss": lambda: index.search(x, 1)[0].sum()}
    )


def gmm(rng: np.random.Generator, size: Size) -> Iterator[Case]:
    from sklearn.mixture import GaussianMixture

    m, (rows, features, count) = ji.gmm, size
    mean, cov, weights = (
        rng.normal(size=(count, features)),
        covariances(rng, features, count),
        rng.dirichlet([5] * count),
    )
    variances = np.diagonal(cov, 0, 1, 2)
    for kind, parts, roots in (
        ("diag", DiagonalGaussian(mean, variances), variances**-0.5),
        ("full", Gaussian(mean, cov), linalg.inv(np.linalg.cholesky(cov)).mT),
    ):
        p, note = single(m.Params(weights, parts)), ", diagonal" * (kind == "diag")
        known = single({"means_": mean, "covariances_": jax.tree.leaves(parts)[1], "precisions_cholesky_": roots})
        model = with_attributes(GaussianMixture(count, covariance_type=kind), weights_=weights, **known)
        x = np.asarray(m.sample(KEY, p, rows)[1])
        for ours, theirs in (("log_prob", "score_samples"), ("predict_probs", "predict_proba"), ("predict",) * 2):
            yield Case(
                ours + note, getattr(m, ours), (p, x), {"scikit-learn": functools.partial(getattr(model, theirs), x)}
            )
        yield drawn(
            "sample" + note,
            lambda key, p: m.sample(key, p, rows),
            (p,),
            {"scikit-learn": functools.partial(model.sample, rows)},
        )
    q = model.predict_proba(x).astype(np.float32)
    peers = {"scikit-learn": lambda: (q * model._estimate_weighted_log_prob(x)).sum() + special.entr(q).sum()}
    yield Case("free_energy", m.free_energy, (p, x, q), peers)
    gappy = with_gaps(rng, x[:5000])

    def marginalized(p: Any, x: Any) -> Any:
        seen = ~jnp.isnan(x)[:, None]
        covs = jnp.where(seen[..., None] & seen[..., None, :], p.components.cov, jnp.eye(features) / (2 * np.pi))
        errors = jnp.nan_to_num(x[:, None] - p.components.mean)
        return jax.nn.logsumexp(jax.scipy.stats.multivariate_normal.logpdf(errors, 0 * errors, covs), 1, p.weights)

    yield Case("log_prob, 10% missing, at most 5,000 rows", m.log_prob, (p, gappy), {"textbook JAX": Jax(marginalized)})


MODELS = (basis, linear_regression, bayesian_regression, logistic_regression, pca, factor_analysis, ica, kmeans, gmm)
