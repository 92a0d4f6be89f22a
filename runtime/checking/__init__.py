"""Checking an optimized program against its original, under the numerics contract."""
