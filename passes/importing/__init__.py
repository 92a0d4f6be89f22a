"""Importing: from whole-tensor ops to groups."""
