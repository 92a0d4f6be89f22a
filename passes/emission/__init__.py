"""Emission: from a scheduled group and a tile to one Triton kernel."""
