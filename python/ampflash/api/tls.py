"""The server's TLS settings, from vLLM's --ssl-* flags."""

import logging
import ssl
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from ampflash.api.options import ServerOptions
from ampflash.checkpoints.files import user_path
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
            return [user_path(file).stat().st_mtime_ns for file in files if file]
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
    _load_pair(context, options.ssl_certfile, options.ssl_keyfile)
    try:
        if options.ssl_ca_certs:
            flag = "--ssl-ca-certs"
            context.load_verify_locations(_readable(flag, options.ssl_ca_certs))
        if options.ssl_ciphers:
            flag = "--ssl-ciphers"
            context.set_ciphers(options.ssl_ciphers)
    except OSError as error:
        raise StartupError(f"TLS cannot be set up: {error}. Check {flag}.") from None
    return context


def _load_pair(context: ssl.SSLContext, certfile: str, keyfile: str | None) -> None:
    certificate = _readable("--ssl-certfile", certfile)
    key = _readable("--ssl-keyfile", keyfile) if keyfile else certificate
    try:
        context.load_cert_chain(certificate, key, _refuse_password)
    except OSError as error:
        reason = getattr(error, "reason", None)
        # OpenSSL gives the last of these for a key of another algorithm than the certificate's.
        if reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            cause = f"the key in {key} does not belong to the certificate in {certificate}"
        elif reason:
            cause = str(error)
        else:  # OpenSSL says only "PEM lib"
            cause = f"{certificate} must hold a certificate and {key} its private key, in PEM"
        raise StartupError(f"TLS cannot be set up: {cause}. Check --ssl-certfile and --ssl-keyfile.") from None


def _readable(flag: str, file: str) -> Path:
    """Checks that the file can be read, since the ssl module's errors do not name it."""
    path = user_path(file)
    try:
        path.open("rb").close()
    except OSError as error:
        raise StartupError(f"Cannot read {flag} {path}: {error.strerror}.") from None
    return path


def _refuse_password() -> NoReturn:
    raise StartupError("The TLS key is encrypted. Write a copy without a password with `openssl pkey`, and name that.")
