"""One step of Baum-Welch, for the iteration driver."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinfer._fitting import Update
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.small import stored
from jaxinfer._sequences import Method
from jaxinfer._streams import Stream, fold
from jaxinfer.distributions import Categorical, _components
from jaxinfer.hmm import _emissions, _params
from jaxinfer.hmm._engine import infer
from jaxinfer.hmm._params import Batch, Params


class _Expected(NamedTuple):
    """Sums over the sequences."""

    log_likelihood: Array
    counts: dict[str, Array]  # of first states and of transitions, by the field that they estimate
    emission: Any  # from `_emissions.summarize`


@dataclasses.dataclass(frozen=True)
class Step:
    frozen: frozenset[str]
    method: Method

    @property
    def frozen_in_emission(self) -> frozenset[str]:
        return frozenset(name[len("emission.") :] for name in self.frozen if name.startswith("emission"))

    def __call__(self, params: Params, data: tuple[Batch | Stream, Array]) -> Update:
        return _maximize(self, params, fold(functools.partial(_expect, self, params), data[0]), data[1])


@compiled("step")
def _expect(step: Step, params: Params, batch: Batch) -> _Expected:
    outputs = infer(frozenset({"weights", "counts"}), step.method, _params.build(params, batch))
    weights = jnp.swapaxes(outputs["weights"], 0, 1)
    flat = stored(weights).reshape(len(weights), -1)
    return _Expected(
        outputs["log_likelihood"].sum(),
        {"initial_probs": weights[..., 0].sum(1), "transition_matrix": outputs["counts"].sum(0)},
        _emissions.summarize(params.emission, batch.observations, flat, step.frozen_in_emission),
    )


@compiled("step")
def _maximize(step: Step, params: Params, found: _Expected, pseudocount: Array) -> Update:
    pseudocount, within = pseudocount.astype(params.initial_probs.dtype), step.frozen_in_emission
    refits = {"emission": _emissions.refit(params.emission, found.emission, within, pseudocount)}
    for name in sorted(found.counts.keys() - step.frozen):
        refits[name] = _components.refit_probs(getattr(params, name), found.counts[name], pseudocount)
    smoothed = [getattr(params, name) for name in refits if name in found.counts]
    smoothed += [params.emission.probs] if isinstance(params.emission, Categorical) and not within else []
    penalty = -pseudocount * sum(jnp.log(jnp.where(p > 0, p * p.shape[-1], 1)).sum() for p in smoothed)
    return Update(
        loss=penalty - found.log_likelihood,
        params=params.replace(**{name: refit.value for name, refit in refits.items()}),
        gain=jnp.stack([refit.gain for refit in refits.values()]).sum(),
        collapsed=refits["emission"].collapsed,
    )
