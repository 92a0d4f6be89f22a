"""The front of `import-stablehlo`: which primitive each op is, and what stays with XLA."""
