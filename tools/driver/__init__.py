"""The parts of the `opt-fuse` command."""
