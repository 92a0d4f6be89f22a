"""Timing on a GPU, and the tuner that stores what wins."""
