"""Raising: from one launch of a Triton kernel to the expressions that it computes."""
