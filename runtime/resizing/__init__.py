"""One optimized program for a whole bucket of batch sizes, and its copy for each size."""
