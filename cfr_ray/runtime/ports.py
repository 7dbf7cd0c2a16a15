"""Checking a port before a slow start, so that a busy one is refused at once."""

import socket

from cfr_ray.errors import InputError


def free_port(host: str, port: int) -> int:
    """Port 0 stands for any free one."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
            return int(probe.getsockname()[1])
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Cannot listen on {host}:{port} ({error}). Change --port or --host."
        ) from None
