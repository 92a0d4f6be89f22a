"""Ways into a program: captured Triton launches, and StableHLO."""
