"""Moments of each domain, and the routers solved from them."""
