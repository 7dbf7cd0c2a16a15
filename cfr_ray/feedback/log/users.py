"""The keyed hash that the log keeps in place of a request's `user`.

The secret is the agent's own, which is kept in MLflow and not in the log. A server that has no
MLflow, as for an export, keeps one in the log's folder.
"""

import hashlib
import hmac
import secrets

from cfr_ray.feedback.log.folder import LogFolder

_SECRETS = "secrets"


def user_hash(secret: str, user: str) -> str:
    """Return the secret's id, a dot, and the HMAC of the user."""
    code = hmac.new(secret.encode(), user.encode(errors="surrogatepass"), "sha256")
    return f"{secret_id(secret)}.{code.hexdigest()[:32]}"


def secret_id(secret: str) -> str:
    return hashlib.sha256(f"secret {secret}".encode()).hexdigest()[:8]


def folder_secrets(folder: LogFolder) -> list[str]:
    """There are several if servers made theirs at the same moment."""
    return [file.read().decode() for file in (folder.root / _SECRETS).entries()[0]]


def folder_secret(folder: LogFolder) -> str:
    """Return a secret that the folder has, and make one if it has none."""
    if known := folder_secrets(folder):
        return known[0]
    folder.create()
    secret = secrets.token_hex(32)
    (folder.root / _SECRETS / secret_id(secret)).write_whole(secret.encode())
    return secret
