"""The Jupyter server extension, which supervises hosts and proxies them behind Jupyter's login."""
