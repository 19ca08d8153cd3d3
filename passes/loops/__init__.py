"""The passes that concern loops alone."""
