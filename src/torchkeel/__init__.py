"""A device runtime for PyTorch. Importing it changes nothing."""
