"""Says what is wrong with a Redis server, in words that follow "the server" and quote nothing from the URL.

redis-py raises its `ConnectionError` for nearly everything that goes wrong before the first reply. The true cause is
the `OSError` that it was handling, or the server's own words.
"""

from __future__ import annotations

import socket

TOO_SLOW = "does not answer in time"
_UNREACHABLE = "cannot be reached"
# A server gives its reason and closes at once, so a client that is still writing may never read it.
_HANGS_UP = (
    "closes the connection; it may need TLS (rediss://) or a client certificate (ssl_certfile), "
    "or have too many clients"
)

_BY_REPLY = {
    "without any password configured": "needs no password, and refuses the one that it is given",
    "no password is set": "needs no password, and refuses the one that it is given",
    "authentication required": "needs a password",
    "max number of clients": "has too many clients",
    "db index is out of range": "has no database of that number",
    "running in protected mode": "is in protected mode, and takes only local clients until it has a password",
    "in cluster mode": "is part of a Redis Cluster, which is not supported",
    "connection closed by server": _HANGS_UP,
}

# OpenSSL's X509_V_ERR codes. Its own text would show the host's name.
_BY_VERIFY_CODE = {
    9: "is not valid yet",
    10: "has expired",
    **dict.fromkeys((2, 18, 19, 20, 21), "no trusted authority has signed; name the authority in ssl_ca_certs"),
    **dict.fromkeys((62, 64), "is for another host"),
}


def describe(error: Exception) -> str:
    from redis import exceptions

    if isinstance(error, exceptions.TimeoutError):
        return TOO_SLOW
    if type(error) is exceptions.ConnectionError and (cause := _os_error_behind(error)):
        return _describe_os_error(cause)
    if reply := next((text for words, text in _BY_REPLY.items() if words in str(error).lower()), None):
        return reply
    by_kind: dict[type[Exception], str] = {
        exceptions.AuthenticationError: "does not accept the user name and password",
        exceptions.BusyLoadingError: "is still loading its data",
        exceptions.ConnectionError: _UNREACHABLE,
        exceptions.ReadOnlyError: "is read-only",
        exceptions.OutOfMemoryError: "is out of memory",
        exceptions.NoPermissionError: "does not permit this user a command or key",
    }
    known = (text for kind, text in by_kind.items() if isinstance(error, kind))
    return next(known, f"cannot be used ({type(error).__name__})")


def _os_error_behind(error: BaseException | None) -> OSError | None:
    while error is not None and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    return error


def _describe_os_error(error: OSError) -> str:
    if type(error).__module__ == "ssl":  # which Python may be built without
        return _describe_tls_error(error)
    if isinstance(error, socket.gaierror):
        return "has a host name that cannot be resolved"
    if isinstance(error, FileNotFoundError | IsADirectoryError):
        return "cannot be used, as a certificate or key file in its URL is missing"
    if isinstance(error, ConnectionResetError | BrokenPipeError):
        return _HANGS_UP
    return _UNREACHABLE


def _describe_tls_error(error: OSError) -> str:
    import ssl

    if isinstance(error, ssl.SSLCertVerificationError):
        return f"has a TLS certificate that {_BY_VERIFY_CODE.get(error.verify_code, 'cannot be verified')}"
    if isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError):
        return "closes the connection during TLS; it may need a client certificate (ssl_certfile), or redis://"
    reason = getattr(error, "reason", None) or ""
    if getattr(error, "library", None) in ("X509", "PEM") or "PEM lib" in str(error):
        return "cannot be used, as a certificate or key file in its URL is not valid"
    if "ALERT" in reason and ("CERTIFICATE" in reason or "UNKNOWN_CA" in reason):
        return "needs a client certificate that it trusts (ssl_certfile and ssl_keyfile)"
    if reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return "does not speak TLS; use redis:// for it"
    return f"fails in TLS ({reason or type(error).__name__})"
