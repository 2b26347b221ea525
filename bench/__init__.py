"""Benchmarks of jaxinfer beside its peers. Run `python -m bench --help`."""
