"""One memory API over cpu, cuda and xpu."""
