"""The server's TLS settings, from vLLM's --ssl-* flags."""

import logging
import ssl
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from ampflash.api.options import ServerOptions
from ampflash.errors import StartupError

logger = logging.getLogger(__name__)


class Tls:
    """Loads the TLS certificate. Raises StartupError if the --ssl-* flags are incomplete or their files unusable."""

    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._changed = self._change_times()
        self._context = _context(options)

    def context(self) -> ssl.SSLContext | None:
        """The settings for a new connection, or None for plain HTTP."""
        if self._options.enable_ssl_refresh and (changed := self._change_times()) != self._changed:
            self._changed = changed
            try:
                self._context = _context(self._options)
                logger.info("The TLS certificate was loaded again.")
            except StartupError as error:  # a renewal may have replaced the certificate, but not yet its key
                logger.warning("The earlier certificate stays in use. %s", error)
        return self._context

    def _change_times(self) -> list[int]:
        files = (self._options.ssl_certfile, self._options.ssl_keyfile, self._options.ssl_ca_certs)
        with suppress(OSError):
            return [Path(file).stat().st_mtime_ns for file in files if file]
        return []


def _context(options: ServerOptions) -> ssl.SSLContext | None:
    others = (options.ssl_keyfile, options.ssl_ca_certs, options.ssl_ciphers, options.ssl_cert_reqs or None)
    if options.ssl_certfile is None and all(each is None for each in others):
        return None
    if not options.ssl_certfile:
        raise StartupError("TLS needs a certificate. Name its file with --ssl-certfile, or leave out all --ssl flags.")
    if options.ssl_cert_reqs and not options.ssl_ca_certs:
        raise StartupError("--ssl-cert-reqs checks clients' certificates. Name their authority with --ssl-ca-certs.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
    flags = "--ssl-certfile and --ssl-keyfile"
    try:
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile or None, _refuse_password)
        if options.ssl_ca_certs:
            flags = "--ssl-ca-certs"
            context.load_verify_locations(options.ssl_ca_certs)
        if options.ssl_ciphers:
            flags = "--ssl-ciphers"
            context.set_ciphers(options.ssl_ciphers)
    except OSError as error:
        raise StartupError(f"TLS cannot be set up: {error}. Check {flags}.") from None
    return context


def _refuse_password() -> NoReturn:
    raise StartupError("The TLS key is encrypted. Write a copy without a password with `openssl pkey`, and name that.")
