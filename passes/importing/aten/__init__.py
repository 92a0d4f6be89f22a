"""Torch's operators as groups, with the values that eager torch gives."""
