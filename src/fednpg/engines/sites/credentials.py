"""A folder of certificates, as the server or a site reads it."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from fednpg.errors import InputError
from fednpg.storage.files import as_path

AUTHORITY, CERTIFICATE, KEY, REVOKED = "ca.pem", "cert.pem", "key.pem", "crl.pem"


@dataclass(frozen=True)
class Credentials:
    folder: Path
    authority: bytes
    chain: bytes
    key: bytes

    @classmethod
    def read(cls, place: str | Path) -> "Credentials":
        folder = as_path(place)
        authority, chain, key = (_read(folder / name) for name in (AUTHORITY, CERTIFICATE, KEY))
        try:
            name = AUTHORITY
            x509.load_pem_x509_certificates(authority)
            name = CERTIFICATE
            certificate = x509.load_pem_x509_certificate(chain)
            name = KEY
            public = load_pem_private_key(key, password=None).public_key()
        except (ValueError, TypeError) as error:
            raise InputError(f"{folder / name} is not a PEM file without a password") from error
        check_key(public, folder / KEY)
        if public != certificate.public_key():
            raise InputError(f"{folder / KEY} is not the key of {folder / CERTIFICATE}")
        if fault := out_of_date(certificate):
            raise InputError(f"{folder / CERTIFICATE} {fault}")
        return cls(folder, authority, chain, key)


def check_key(public: object, path: Path) -> None:
    """With any other kind, gRPC's handshake fails, and does not say why."""
    curve = public.curve.name if isinstance(public, ec.EllipticCurvePublicKey) else None
    if not (isinstance(public, rsa.RSAPublicKey) or curve in ("secp256r1", "secp384r1")):
        kind = curve or type(public).__name__.removesuffix("PublicKey")
        raise InputError(
            f"{path} has a key of kind {kind}, and gRPC takes only RSA, P-256 or P-384"
        )


def out_of_date(certificate: x509.Certificate) -> str | None:
    now = datetime.now(UTC)
    if now > certificate.not_valid_after_utc:
        return f"expired on {certificate.not_valid_after_utc:%Y-%m-%d}"
    if now < certificate.not_valid_before_utc:
        return f"is not valid until {certificate.not_valid_before_utc:%Y-%m-%d %H:%M} UTC"
    return None


def name_of(certificate: x509.Certificate | x509.CertificateSigningRequest) -> str:
    names = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    if len(names) != 1 or not str(names[0].value).isprintable():
        raise InputError("a site's certificate needs one printable common name")
    return str(names[0].value)


def _read(path: Path) -> bytes:
    if not path.is_file():
        raise InputError(f"there is no {path}; fednpg certs writes one folder for each party")
    return path.read_bytes()
