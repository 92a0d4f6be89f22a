"""What every layer may use and no compiler is about: errors, files, caches and child processes."""
