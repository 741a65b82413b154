"""The runtime port and its adapters: the only package that knows a provider."""
