"""What the legalize passes share: rewriting arithmetic inside a kernel."""
