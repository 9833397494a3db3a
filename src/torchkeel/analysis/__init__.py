"""What a snapshot says: who holds the peak, what grows, and why memory ran out."""
