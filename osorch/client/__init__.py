"""The SDK, the magics and the command line."""
