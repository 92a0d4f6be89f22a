"""What the fusion passes share: which groups can merge, how, and whether it pays."""
