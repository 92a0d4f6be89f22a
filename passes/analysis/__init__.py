"""Analyses: they return plain values and change no IR."""
