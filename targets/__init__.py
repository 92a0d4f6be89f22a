"""GPU descriptions, tiles, the cost model, and compiling through Triton."""
