"""What runs inside each Python process of a planned program."""
