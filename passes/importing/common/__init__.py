"""What every importer shares: a graph of tensors, its primitives, and the way to groups."""
