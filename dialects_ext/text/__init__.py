"""Programs as text: reading and printing them, and exchanging them with Triton."""
