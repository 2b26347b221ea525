"""Time jaxinfer beside its installed peers, and print a Markdown table."""

import argparse
import os
import platform
import re
import sys

import jax

from bench import ar, estimation, hmm, latent, lgssm, markov, regression
from bench.harness import bandwidth, measure

SUITES = (lgssm, hmm, markov, ar, regression, latent, estimation)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the jobs whose name matches this expression")
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds; the median counts")
    parser.add_argument("--seed", type=int, default=0, help="of the models and the data")
    parser.add_argument("--peers", default="", help="time only the peers whose name matches this expression")
    args = parser.parse_args()
    jobs = [job for suite in SUITES for job in suite.jobs(args.seed, args.peers) if re.search(args.pattern, job.name)]
    if not jobs:
        parser.error(f"no job matches {args.pattern!r}")
    device = jax.devices()[0].device_kind
    print(f"JAX {jax.__version__}, Python {platform.python_version()}, {device}, {os.cpu_count()} CPU cores\n")
    if accelerated := jax.default_backend() != "cpu":
        print(
            f"A copy on this device moves {bandwidth() / 1e9:,.0f} GB/s. A job's figure counts arguments and results.\n"
        )
    print("| job | jaxinfer, ms | fastest peer | peer, ms | ratio | target | first call, s |" + " GB/s |" * accelerated)
    print("|---|--:|---|--:|--:|--:|--:|" + "--:|" * accelerated)
    for job in jobs:
        result = measure(job, args.rounds)
        comparison, target = "none | |", "" if job.target is None else f"{job.target:g}x"
        if result.peers:
            peer, seconds = min(result.peers.items(), key=lambda item: item[1])
            comparison = f"{peer} | {seconds * 1e3:.2f} | {seconds / result.seconds:.1f}x"
            target += " missed" if job.target and seconds / result.seconds < job.target else ""
            target += f", at a {result.shortfall:.2%} worse objective" * bool(result.shortfall)
        print(
            f"| {job.name} | {result.seconds * 1e3:.2f} | {comparison} | {target} | {result.first_call:.1f} |"
            + f" {result.traffic / result.seconds / 1e9:,.0f} |" * accelerated,
            flush=True,
        )
        for peer, fault in result.excluded.items():
            print(f"{job.name}: {peer} is left out, because its {fault}", file=sys.stderr)


if __name__ == "__main__":
    main()
