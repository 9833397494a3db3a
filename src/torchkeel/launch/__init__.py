"""Starts a user's program, and its children, under the runtime."""
