"""Terminal, JSON and HTML views."""
