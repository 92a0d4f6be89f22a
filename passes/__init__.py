"""The pass framework, and one pass to a module."""
