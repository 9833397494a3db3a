"""Device profiles, the host's limits, capabilities and gates."""
