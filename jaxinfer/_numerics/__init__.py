"""Small-matrix algebra, loops and batching: everything that is tuned to XLA."""
