"""One module for each stage. Its `run` takes a `Worker`."""
