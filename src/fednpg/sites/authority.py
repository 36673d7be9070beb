"""A small certificate authority for one federation."""

import ipaddress
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID

from fednpg.config import MAX_FILE_BYTES
from fednpg.engines.grpc.credentials import (
    AUTHORITY,
    CERTIFICATE,
    KEY,
    REVOKED,
    check_key,
    name_of,
    parse_lists,
)
from fednpg.errors import InputError
from fednpg.storage.files import check_replaceable, new_folder, write_atomically

PEM = serialization.Encoding.PEM
REQUEST = "request.pem"
AUTHORITY_DAYS = 3650
_CLOCK_SKEW = timedelta(hours=1)  # A site's clock may be this far behind the authority's.

# These two folders lie beside those of the sites, so no site may have their names.
_SERVER_FOLDER = "server"
_AUTHORITY_FOLDER = "authority"
_ISSUED_FOLDER = "issued"  # In this one, the authority keeps a copy of each certificate.

_SITE_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"
_HOST_NAME = r"[A-Za-z0-9_.-]{1,253}"


def issue(out: Path, hosts: Sequence[str], sites: Sequence[str], days: int) -> list[Path]:
    """Write the folders that `out` lacks, under its authority, and return their paths.

    The server gets a folder if `hosts` are given, and each site gets one. Nothing is overwritten.
    """
    _check_names(out, sites)
    host_names = [_host_name(host) for host in hosts]
    server = out / _SERVER_FOLDER
    has_authority = (out / _AUTHORITY_FOLDER).exists()
    if server.exists():
        if not has_authority:
            raise InputError(f"{server} exists, but the authority that signed it is not in {out}")
        _check_hosts(server, host_names)
    elif not hosts and not has_authority:
        raise InputError("--host must give the name or address at which sites reach the server")

    authority = Authority(out / _AUTHORITY_FOLDER)
    written = []
    if hosts and not server.exists():
        written.append(authority.issue(server, "server", days, host_names))
        authority.publish(server)
    for site in sites:
        written.append(authority.issue(out / site, site, days))
    return written


def request(out: Path, sites: Sequence[str]) -> list[Path]:
    """Make each site's key where it will stay, and return requests that an authority can sign."""
    _check_names(out, sites)
    for site in sites:
        with new_folder(out / site) as folder:
            builder = x509.CertificateSigningRequestBuilder(_subject(site))
            signed = builder.sign(_new_key(folder), hashes.SHA256())
            (folder / REQUEST).write_bytes(signed.public_bytes(PEM))
    return [out / site / REQUEST for site in sites]


def sign(out: Path, site: str, path: Path, days: int) -> Path:
    """Sign the request at `path`, and return the site's new folder, which holds no key.

    A request could claim any name, so the caller says which `site` it must be from.
    """
    _check_names(out, [site])
    if not (out / _AUTHORITY_FOLDER).exists():
        raise InputError(f"{out} has no authority; make one with fednpg certs --host first")
    public_key = _requested_key(path, site)
    return Authority(out / _AUTHORITY_FOLDER).issue(out / site, site, days, public_key=public_key)


def revoke(out: Path, sites: Sequence[str]) -> Path:
    """Revoke every certificate issued so far to `sites`, and return the path of the new list."""
    paths = sorted(out.glob(f"{_AUTHORITY_FOLDER}/{_ISSUED_FOLDER}/*.pem"))
    issued = [_read_certificate(path) for path in paths]
    unknown = set(sites) - {name_of(certificate) for certificate in issued}
    if unknown:
        raise InputError(f"{out} issued no certificate to {', '.join(sorted(unknown))}")

    server = out / _SERVER_FOLDER
    authority = Authority(out / _AUTHORITY_FOLDER)
    authority.check_list(server)
    authority.revoke(
        [certificate.serial_number for certificate in issued if name_of(certificate) in sites]
    )
    if server.exists():
        return authority.publish(server)
    return authority.folder / REVOKED


class Authority:
    """The certificate authority whose key is in `folder`. A new one is made if that is missing."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not folder.exists():
            with new_folder(folder) as draft:
                _create_authority(draft)
        self._key = _read_key(folder / KEY)
        self._certificate = _read_certificate(folder / CERTIFICATE)

    def issue(
        self,
        folder: Path,
        name: str,
        days: float,
        hosts: Sequence[x509.GeneralName] = (),
        public_key: CertificatePublicKeyTypes | None = None,
    ) -> Path:
        """Write a new `folder` with a certificate for `name`, and return its path.

        A certificate with `hosts` can only serve, and one without can only join. With no
        `public_key`, the folder gets a new key.
        """
        with new_folder(folder) as draft:
            if public_key is None:
                public_key = _new_key(draft).public_key()
            certificate = self._signed(name, public_key, days, hosts)
            (draft / CERTIFICATE).write_bytes(certificate.public_bytes(PEM))
            (draft / AUTHORITY).write_bytes(self._certificate.public_bytes(PEM))
            copy = self.folder / _ISSUED_FOLDER / f"{certificate.serial_number:x}.pem"
            write_atomically(copy, certificate.public_bytes(PEM))
        return folder

    def revoke(self, serials: Sequence[int]) -> None:
        """Add the certificates with these serial numbers to the authority's revocation list."""
        now = datetime.now(UTC)
        path = self.folder / REVOKED
        try:
            listed = parse_lists(path.read_bytes())[0] if path.exists() else ()
        except ValueError:
            raise InputError(
                f"{path} is damaged; restore it, or delete it and revoke anew"
            ) from None
        entries = {entry.serial_number: entry for entry in listed}
        for serial in serials:
            entries.setdefault(serial, x509.RevokedCertificateBuilder(serial, now).build())
        builder = x509.CertificateRevocationListBuilder(
            issuer_name=self._certificate.subject,
            last_update=now - _CLOCK_SKEW,
            next_update=now + timedelta(days=AUTHORITY_DAYS),
            extensions=[],
            revoked_certificates=list(entries.values()),
        )
        write_atomically(path, builder.sign(self._key, hashes.SHA256()).public_bytes(PEM))

    def check_list(self, server: Path) -> None:
        """Refuse to go on if the `server` folder has a revocation list that another has signed."""

        def is_ours(path: Path) -> bool:
            with suppress(ValueError):
                lists = parse_lists(path.read_bytes())
                key = self._key.public_key()
                return all(revocations.is_signature_valid(key) for revocations in lists)
            return False

        check_replaceable(server / REVOKED, "a revocation list", is_ours)

    def publish(self, server: Path) -> Path:
        """Copy the revocation list, if there is one, to the `server` folder. Return its path."""
        if (self.folder / REVOKED).exists():
            write_atomically(server / REVOKED, (self.folder / REVOKED).read_bytes())
        return server / REVOKED

    def _signed(
        self,
        name: str,
        key: CertificatePublicKeyTypes,
        days: float,
        hosts: Sequence[x509.GeneralName],
    ) -> x509.Certificate:
        usage = ExtendedKeyUsageOID.SERVER_AUTH if hosts else ExtendedKeyUsageOID.CLIENT_AUTH
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        builder = (
            _builder(_subject(name), self._certificate.subject, key, days)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([usage]), critical=False)
            .add_extension(issuer, critical=False)
        )
        if hosts:
            builder = builder.add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        return builder.sign(self._key, hashes.SHA256())


def _create_authority(folder: Path) -> None:
    """Write a key and a self-signed certificate, which may sign certificates and revocations."""
    key = _new_key(folder)
    (folder / _ISSUED_FOLDER).mkdir()
    name = _subject(f"fednpg authority {os.urandom(4).hex()}")
    usage = x509.KeyUsage(
        key_cert_sign=True,
        crl_sign=True,
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    certificate = (
        _builder(name, name, key.public_key(), AUTHORITY_DAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)
        .sign(key, hashes.SHA256())
    )
    (folder / CERTIFICATE).write_bytes(certificate.public_bytes(PEM))


def _requested_key(path: Path, site: str) -> CertificatePublicKeyTypes:
    """Read the public key of a signing request, which must be sound and in the name of `site`."""
    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"there is no signing request at {path}")
    try:
        signing_request = x509.load_pem_x509_csr(path.read_bytes())
        public_key = signing_request.public_key()
        is_self_signed = signing_request.is_signature_valid
    except (ValueError, UnsupportedAlgorithm):
        raise InputError(f"{path} is not a PEM signing request") from None
    check_key(public_key, path)
    if not is_self_signed:
        raise InputError(f"{path} is not signed by its own key")
    claimed = name_of(signing_request)
    if claimed != site:
        raise InputError(f"{path} asks for the name {claimed!r:.70}, not {site!r}")
    return public_key


def _check_hosts(server: Path, hosts: Sequence[x509.GeneralName]) -> None:
    """Refuse any host that the certificate in the `server` folder does not cover."""
    certificate = _read_certificate(server / CERTIFICATE)
    covered = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    if not set(hosts) <= set(covered):
        raise InputError(f"{server} is for other hosts; move it away to issue a new certificate")


def _check_names(out: Path, sites: Sequence[str]) -> None:
    for site in sites:
        reserved = site.lower() in (_SERVER_FOLDER, _AUTHORITY_FOLDER)
        if reserved or not re.fullmatch(_SITE_NAME, site):
            raise InputError(
                f"{site!r} cannot name a site: use up to 63 letters, digits, dots, dashes and "
                "underscores, and neither 'server' nor 'authority'"
            )
        if sites.count(site) > 1:
            raise InputError(f"the site {site} is named twice")
        if (out / site).exists():
            raise InputError(f"{out / site} exists; move it away to issue a new certificate")


def _new_key(folder: Path) -> ec.EllipticCurvePrivateKey:
    """Make a private key, and write it to a file in `folder` that only its owner can read."""
    key = ec.generate_private_key(ec.SECP256R1())
    (folder / KEY).touch(mode=0o600, exist_ok=False)
    (folder / KEY).write_bytes(
        key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return key


def _builder(
    subject: x509.Name, issuer: x509.Name, key: CertificatePublicKeyTypes, days: float
) -> x509.CertificateBuilder:
    start = datetime.now(UTC) - _CLOCK_SKEW
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key,
        serial_number=x509.random_serial_number(),
        not_valid_before=start,
        not_valid_after=start + _CLOCK_SKEW + timedelta(days=days),
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


def _read_key(path: Path) -> ec.EllipticCurvePrivateKey:
    with suppress(ValueError, TypeError):
        key = serialization.load_pem_private_key(path.read_bytes(), password=None)
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return key
    raise InputError(f"{path} is damaged, or is not a key that fednpg wrote")


def _read_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except ValueError:
        raise InputError(f"{path} is damaged: it is not a whole PEM certificate") from None


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not re.fullmatch(_HOST_NAME, host):
            raise InputError(f"--host takes a name or an address, with no port: {host!r}") from None
        return x509.DNSName(host.lower())
