"""A folder of certificates as the server or a site reads it, and the revocation lists in it."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from fednpg.errors import InputError
from fednpg.storage.files import as_path

# These are the files in a party's folder. Only the last is optional.
AUTHORITY = "ca.pem"
CERTIFICATE = "cert.pem"
KEY = "key.pem"
REVOKED = "crl.pem"

MAX_CHAIN = 16  # A site may show this many certificates.
_GRPC_CURVES = ("secp256r1", "secp384r1")

Certificate = x509.Certificate
RevocationList = x509.CertificateRevocationList

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Credentials:
    """What the server or a site needs for mutual TLS. The bytes are the contents of PEM files.

    Attributes:
        folder: The folder that holds the files.
        authority: The certificates of the authorities that the party trusts.
        chain: The party's own certificate, and then any that are above it.
        key: The party's private key.
    """

    folder: Path
    authority: bytes
    chain: bytes
    key: bytes

    @classmethod
    def read(cls, place: str | Path) -> "Credentials":
        """Read a party's folder, and raise `InputError` if gRPC could not use what it holds."""
        folder = as_path(place)
        authority = _read(folder / AUTHORITY)
        chain = _read(folder / CERTIFICATE)
        key = _read(folder / KEY)
        with _parsing(folder / AUTHORITY):
            x509.load_pem_x509_certificates(authority)
        with _parsing(folder / CERTIFICATE):
            certificate = x509.load_pem_x509_certificate(chain)
        with _parsing(folder / KEY):
            public_key = load_pem_private_key(key, password=None).public_key()

        check_key(public_key, folder / KEY)
        if public_key != certificate.public_key():
            raise InputError(f"{folder / KEY} is not the key of {folder / CERTIFICATE}")
        fault = _out_of_date(certificate)
        if fault:
            raise InputError(f"{folder / CERTIFICATE} {fault}")
        return cls(folder=folder, authority=authority, chain=chain, key=key)

    @property
    def name(self) -> str:
        """The name that the party's certificate gives it."""
        return name_of(x509.load_pem_x509_certificate(self.chain))


def _read(path: Path) -> bytes:
    if not path.is_file():
        raise InputError(f"there is no {path}; fednpg certs writes one folder for each party")
    return path.read_bytes()


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a PEM file without a password") from error


def check_key(public_key: object, path: Path) -> None:
    """Raise `InputError` unless gRPC takes this kind of key, which came from the file `path`.

    With any other kind, gRPC's handshake fails and does not say why.
    """
    if isinstance(public_key, rsa.RSAPublicKey):
        return
    if isinstance(public_key, ec.EllipticCurvePublicKey):
        kind = public_key.curve.name
    else:
        kind = type(public_key).__name__.removesuffix("PublicKey")
    if kind not in _GRPC_CURVES:
        raise InputError(
            f"{path} has a key of kind {kind}, and gRPC takes only RSA, P-256 or P-384"
        )


def _out_of_date(certificate: Certificate) -> str | None:
    """Say how a certificate is not valid today, or return None if it is."""
    now = datetime.now(UTC)
    if now > certificate.not_valid_after_utc:
        return f"expired on {certificate.not_valid_after_utc:%Y-%m-%d}"
    if now < certificate.not_valid_before_utc:
        return f"is not valid until {certificate.not_valid_before_utc:%Y-%m-%d %H:%M} UTC"
    return None


def name_of(certificate: Certificate | x509.CertificateSigningRequest) -> str:
    """Return a site's name, which is the common name in its certificate or signing request."""
    attributes = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    names = [str(attribute.value) for attribute in attributes]
    if len(names) != 1 or not names[0].isprintable():
        raise InputError("a site's certificate needs one printable common name")
    return names[0]


def parse_lists(content: bytes) -> list[RevocationList]:
    """Return the lists in a PEM file. Raise `ValueError` if there is none or one is cut."""
    _, *blocks = re.split(rb"(?=-----BEGIN)", content)
    if not blocks or not content.rstrip().endswith(b"-----END X509 CRL-----"):
        raise ValueError("no whole list")
    return [x509.load_pem_x509_crl(block) for block in blocks]


class Revocations:
    """The certificates that the revocation lists in a party's folder have named.

    A bad file is an error at the start. Later it only brings a warning, and a certificate that was
    once revoked stays so for the rest of the run, whatever becomes of the file.
    """

    def __init__(self, credentials: Credentials) -> None:
        self._path = credentials.folder / REVOKED
        self._authorities = x509.load_pem_x509_certificates(
            credentials.authority + b"\n" + credentials.chain
        )
        # A certificate is known by its issuer and its serial number.
        self._revoked: set[tuple[x509.Name, int]] = set()
        self._content = self._path.read_bytes() if self._path.exists() else None
        if self._content is not None:
            self._add_lists(self._content)

    def refresh(self) -> None:
        """Read the file again, and take its lists in if it has changed."""
        try:
            content = self._path.read_bytes()
        except OSError:
            content = None
        if content == self._content:
            return
        self._content = content
        try:
            self._add_lists(content or b"")
        except InputError as error:
            log.warning("%s; the last good list holds", error)

    def chain(self, certificate: Certificate, shown: Sequence[Certificate]) -> list[Certificate]:
        """Return a site's certificate, and each one above it that we hold or the site has shown."""
        if len(shown) > MAX_CHAIN:
            raise InputError(f"it shows more than {MAX_CHAIN} certificates")
        candidates = (*self._authorities, *shown)
        chain = [certificate]
        for below in chain:  # The loop goes on to the issuers that it appends.
            chain += [
                candidate
                for candidate in candidates
                if candidate not in chain and _has_issued(candidate, below)
            ]
        return chain

    def fault(self, chain: Sequence[Certificate]) -> str | None:
        """Say why a site with this chain of certificates is refused, if it is."""
        for depth, certificate in enumerate(chain):
            if (certificate.issuer, certificate.serial_number) in self._revoked:
                whose = "the certificate of an authority above it" if depth else "its certificate"
                return f"{whose} was revoked"
        fault = _out_of_date(chain[0])
        return f"its certificate {fault}" if fault else None

    def _add_lists(self, content: bytes) -> None:
        """Take in every list of a file, or raise `InputError` and take in none."""
        try:
            lists = parse_lists(content)
        except ValueError:
            raise InputError(
                f"{self._path} is empty, cut short, or not a PEM revocation list"
            ) from None
        for revocation_list in lists:
            fault = self._list_fault(revocation_list)
            if fault:
                raise InputError(f"{self._path} has a list {fault}")
        self._revoked |= {
            (revocation_list.issuer, entry.serial_number)
            for revocation_list in lists
            for entry in revocation_list
        }

    def _list_fault(self, revocation_list: RevocationList) -> str | None:
        keys: list[Any] = [
            authority.public_key()
            for authority in self._authorities
            if authority.subject == revocation_list.issuer
        ]
        if not any(revocation_list.is_signature_valid(key) for key in keys):
            return f"that no authority in {AUTHORITY} signed"
        now = datetime.now(UTC)
        valid_from = revocation_list.last_update_utc
        valid_until = revocation_list.next_update_utc
        if valid_until and now > valid_until:
            return f"that expired on {valid_until:%Y-%m-%d}"
        if now < valid_from:
            return f"that is not valid until {valid_from:%Y-%m-%d %H:%M} UTC"
        return None


def _has_issued(issuer: Certificate, certificate: Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        return False
    return True
