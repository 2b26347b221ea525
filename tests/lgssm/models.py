"""Models and data for the tests. Most share their shapes, so that each function is compiled few times."""

import numpy as np

from jaxinfer import lgssm
from tests.support import cast, random_cov

STATES, SIZE, LENGTH = 3, 2, 40
FIELDS = ("initial_mean", "initial_cov", "transition_matrix", "transition_cov", "emission_matrix", "emission_cov")


def random_model(rng, states=STATES, size=SIZE):
    return lgssm.Params(
        rng.normal(size=states),
        random_cov(rng, states),
        0.9 * np.linalg.qr(rng.normal(size=(states, states)))[0],
        0.3 * random_cov(rng, states),
        rng.normal(size=(size, states)),
        0.5 * random_cov(rng, size),
    )


def simulate(rng, params, length=LENGTH, missing=0.0):
    """Observations of a time-invariant model that starts at its initial mean."""

    def noise(cov):
        return rng.multivariate_normal(np.zeros(len(cov)), cov, length, check_valid="ignore")

    state, y = np.asarray(params.initial_mean, float), noise(params.emission_cov)
    for t, move in enumerate(noise(params.transition_cov)):
        y[t] += params.emission_matrix @ state
        state = params.transition_matrix @ state + move
    return np.where(rng.random(y.shape) < missing, np.nan, y)


def ordinary(seed=0, states=STATES, size=SIZE, length=LENGTH, missing=0.2):
    rng = np.random.default_rng(seed)
    params = random_model(rng, states, size)
    return cast((params, simulate(rng, params, length, missing)), np.float32)


def rescale(params, y, state_units, y_units):
    """The same problem in other units."""
    s, u = np.asarray(state_units, float), np.asarray(y_units, float)
    scales = (s, np.outer(s, s), np.outer(s, 1 / s), np.outer(s, s), np.outer(u, 1 / s), np.outer(u, u))
    return lgssm.Params(*(getattr(params, name) * x for name, x in zip(FIELDS, scales, strict=True))), y * u


def _hard():
    rng = np.random.default_rng(1)
    base, eye, zero = random_model(rng), np.eye(STATES), np.zeros((STATES, STATES))
    force = np.array([0.5, 1.0, -0.25])
    trend = np.array([[1.0, 1, 0], [0, 1, 0], [0, 0, -1]])
    models = {
        "complete": base,
        "gaps": base,
        "vague": base.replace(initial_cov=1e6 * eye),
        "vague_trend": base.replace(
            initial_cov=1e6 * eye,
            transition_matrix=trend,
            transition_cov=np.diag([0.1, 0.01, 0.0]),
            emission_matrix=np.array([[1.0, 0, 1], [1, 0, 1]]),
        ),
        "known_start_rank_one_noise": base.replace(initial_cov=zero, transition_cov=np.outer(force, force)),
        "no_state_noise": base.replace(transition_cov=zero, transition_matrix=0.7 * base.transition_matrix),
        "exact_sensor": base.replace(emission_cov=np.diag([0.0, 0.5])),
        "no_sensor_noise": base.replace(emission_cov=np.zeros((SIZE, SIZE))),
        "arma": base.replace(
            transition_matrix=np.array([[0.5, 1, 0], [0.2, 0, 1], [0, 0, 0]]),
            transition_cov=np.outer([1, 0.5, 0.25], [1, 0.5, 0.25]),
            emission_matrix=eye[:SIZE],
            emission_cov=np.diag([0.0, 1.0]),
        ),
        "singular_transition": base.replace(
            transition_matrix=np.outer(force, force) / 2, transition_cov=np.diag([0, 0, 1.0])
        ),
    }
    problems = {name: (p, simulate(rng, p, missing=0.2 * (name != "complete"))) for name, p in models.items()}
    problems["late_start"] = (
        models["vague_trend"],
        np.where(np.arange(LENGTH)[:, None] < 18, np.nan, problems["vague_trend"][1]),
    )
    return cast(problems, np.float32)


HARD = _hard()


def everything(seed=2, length=LENGTH):
    """`(params, y, inputs)` with every field present, and most varying in time."""
    rng = np.random.default_rng(seed)
    base = random_model(rng)
    params = base.replace(
        transition_matrix=base.transition_matrix + 0.1 * rng.normal(size=(length - 1, STATES, STATES)),
        transition_cov=random_cov(rng, STATES, rank=2, batch=(length,)),
        emission_cov=random_cov(rng, SIZE, batch=(length,)),
        transition_offset=rng.normal(size=STATES),
        emission_offset=rng.normal(size=(length, SIZE)),
        transition_input_matrix=rng.normal(size=(length - 1, STATES, 2)),
        emission_input_matrix=rng.normal(size=(SIZE, 2)),
    )
    return cast((params, simulate(rng, base, length, 0.2), rng.normal(size=(length, 2))), np.float32)
