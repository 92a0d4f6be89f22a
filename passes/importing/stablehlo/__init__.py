"""The parts of `import-stablehlo`: what each StableHLO op means, and which ops share a group."""
