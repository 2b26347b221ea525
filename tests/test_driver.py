"""The iteration driver, on steps whose course is known."""

import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinfer as ji
from jaxinfer._fitting import Race, Update, iterate, schedule


def halve(params, limit):
    """The loss is `x^2 + floor`, and NaN once `x` is under `limit`. A negative floor counts as a collapse."""
    x, floor = params
    loss = jnp.where(x < limit, jnp.nan, x**2 + floor)
    return Update(loss, (x / 2, floor), jnp.zeros(()), floor < 0)


def run(*starts, limit=0.0, max_iters=20, tol=1e-3, progress=None, step=halve, race=None):
    starts = [tuple(map(jnp.float32, start)) for start in starts]
    return iterate(step, starts, jnp.float32(limit), 10, schedule("test", max_iters, tol, progress), race)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_it_stops_at_the_first_small_change_and_pads_the_history(wrap):
    fit = wrap(lambda: run((1, 0)))()
    assert fit.converged and fit.num_iters == 5 and fit.params[0] == 2**-5 and fit.loss == 4.0**-5
    np.testing.assert_array_equal(fit.loss_history, 4.0 ** -np.minimum(np.arange(1, 21), 5))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_zero_tolerance_runs_every_step(wrap):
    fit = wrap(lambda: run((0, 0), max_iters=100, tol=0))()
    assert fit.num_iters == 100 and not fit.converged


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_the_lowest_sound_restart_wins(wrap):
    assert wrap(lambda: run((1, 3), (1, -5), (1, 2), (1, np.nan)))().params[1] == 2
    assert wrap(lambda: run((1, -3), (1, -5)))().params[1] == -5


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_only_the_best_after_the_heat_run_on(wrap):
    starts = (64, 0), (1, 3), (8, 1), (1, -5)  # after two steps: 256, 3.06, 5 and a collapse
    for finalists, floor in ((1, 3), (2, 1), (3, 0)):
        fit = wrap(lambda n=finalists: run(*starts, race=Race(2, n)))()
        assert fit.converged and fit.params[1] == floor


def test_a_step_to_nan_is_not_taken():
    with pytest.warns(ji.ConvergenceWarning, match="not finite"):
        fit = run((1, 0), limit=0.2)
    assert fit.params[0] == 0.25 and fit.num_iters == 2 and not fit.converged


def test_a_start_without_a_loss_gives_nan():
    assert np.isnan(jax.jit(lambda: run((1, 0), limit=2))().params).all()


def test_a_promised_gain_delays_stopping_until_the_loss_stalls():
    def hopeful(params, limit):
        return halve(params, limit)._replace(gain=jnp.ones(()))

    fit = run((0, 1), max_iters=100, step=hopeful)
    assert fit.converged and fit.num_iters == 50


def test_the_default_tolerance_polishes_a_brisk_fit_and_ends_a_crawl():
    def crawl(params, _):
        return Update(1 / params[0], (params[0] + 1, params[1]), jnp.zeros(()), jnp.bool_(False))

    assert run((1, 0), tol=None).loss < 1e-8
    fit = run((1, 0), tol=None, max_iters=2000, step=crawl)
    assert fit.converged and 900 < fit.num_iters < 1100


def test_only_an_eager_fit_warns():
    with pytest.warns(ji.ConvergenceWarning, match="raise max_iters"):
        run((1, 0), max_iters=2)
    assert not jax.jit(lambda: run((1, 0), max_iters=2))().converged


def test_the_bar_shows_on_request_and_not_in_a_pipe(capsys):
    run((1, 0))
    assert not capsys.readouterr().err
    run((1, 0), progress=True)
    assert "test: 100%" in capsys.readouterr().err


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a POSIX timer")
def test_an_eager_fit_can_be_interrupted():
    def crawl(params, limit):
        x = jax.lax.fori_loop(0, 20_000, lambda _, x: jnp.cos(x), params[0])
        return halve((x, params[1]), limit)

    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 2.0)
            run((1, 0), max_iters=10**7, tol=0, step=crawl)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize(
    "options", [{"max_iters": 0}, {"max_iters": 2.5}, {"tol": -1}, {"tol": np.nan}, {"progress": "yes"}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        run((1, 0), **options)
