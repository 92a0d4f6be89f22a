"""`fuse-report`: where a program's time goes, before and after fusion."""

from opt_fuse.tools.fuse_report.cli import main

__all__ = ["main"]
