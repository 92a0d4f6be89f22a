"""Programs inside PyTorch: the decorator, torch's operators, and launches with no GPU."""
