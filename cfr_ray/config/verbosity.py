"""Whether the libraries' own logs are shown."""

import logging


def is_verbose() -> bool:
    """`--verbose`, or the `cfr_ray` logger at DEBUG, lets the libraries' logs through."""
    return logging.getLogger("cfr_ray").isEnabledFor(logging.DEBUG)
