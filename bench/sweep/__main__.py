"""Time each public function beside a peer or a baseline, and through each interface. Print a Markdown table."""

import argparse
import functools
import re
import sys
import time
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.harness import Contender, Job, measure, seconds_of
from bench.sweep import rows, sequences, tools
from bench.sweep.cases import Case, Size

# `vmap` is over so many copies of the first argument.
COPIES = 4
INTERFACES = ("plain", "vmap", "grad")


def _plain(case: Case, rounds: int) -> tuple[float, float]:
    """The seconds of the first plain call on JAX arrays, and of later ones."""
    call = Contender(functools.partial(case.function, *jax.device_put(case.args)))
    jax.clear_caches()
    start = time.perf_counter()
    jax.block_until_ready(call.run())
    return time.perf_counter() - start, seconds_of(call, rounds)


def _gradient(case: Case) -> Contender | None:
    """Of the summed squares of the first result, if that is real."""

    def first(*args: Any) -> Any:
        return jax.tree.leaves(case.function(*args))[0]

    if not case.differentiable or jax.eval_shape(first, *case.args).dtype.kind != "f":
        return None
    return case.compiled(jax.grad(lambda *args: (first(*args) ** 2).sum()))


def _row(case: Case, interfaces: list[str], rounds: int, peers: str) -> list[str]:
    first_call, plain = _plain(case, rounds) if "plain" in interfaces else (None, None)
    others = {name: peer for name, peer in case.peers.items() if re.search(peers, name)}
    result = measure(
        Job(case.name, None, lambda: (case.compiled(case.function), case.contenders(others))), rounds, False
    )
    for peer, fault in result.excluded.items():
        print(f"{case.name}: {peer} is left out, because its {fault}", file=sys.stderr)
    peer, seconds = min(result.peers.items(), key=lambda item: item[1], default=("none", None))
    mapped = gradient = None
    if "vmap" in interfaces:
        copies = jax.tree.map(lambda x: jnp.stack([x] * COPIES), case.args[0])
        over_first = jax.vmap(case.function, (0, *[None] * (len(case.args) - 1)))
        mapped = seconds_of(case.compiled(over_first, copies), rounds) / COPIES
    if "grad" in interfaces and (contender := _gradient(case)):
        gradient = seconds_of(contender, rounds)
    times = [
        "" if x is None else f"{x * 1e3:.3g}" if x < 1 else f"{x * 1e3:.0f}"
        for x in (seconds, result.seconds, plain, mapped, gradient)
    ]
    ratio = f"{seconds / result.seconds:.1f}x" if seconds else ""
    return [peer, times[0], ratio, *times[1:], "" if first_call is None else f"{first_call:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the rows whose name matches this expression")
    parser.add_argument("--sizes", nargs="+", choices=("small", "large"), default=("small", "large"))
    parser.add_argument("--interfaces", nargs="*", choices=INTERFACES, default=INTERFACES, help="to time beside jit")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds; the median counts")
    parser.add_argument("--seed", type=int, default=0, help="of the sizes, the models and the data")
    parser.add_argument("--peers", default="", help="time only the peers whose name matches this expression")
    args = parser.parse_args()
    print("| function | N, D, K | fastest peer | peer | ratio | jit | plain | vmap | grad | first call, s |")
    print("|---|---|---|--:|--:|--:|--:|--:|--:|--:|")
    for model in (*sequences.MODELS, *rows.MODELS, *tools.MODELS):
        for large in (size == "large" for size in args.sizes):
            rng = np.random.default_rng([args.seed, zlib.crc32(model.__name__.encode()), large])
            size = Size.draw(rng, large)
            for case in model(rng, size):
                if re.search(args.pattern, name := f"{model.__name__}.{case.name}"):
                    with jax.enable_x64("float64" in name):
                        cells = _row(case, args.interfaces, args.rounds, args.peers)
                    print("|", " | ".join([name, ", ".join(map(str, size)), *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
