"""A small certificate authority for one federation."""

import ipaddress
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from fednpg.engines.sites.credentials import AUTHORITY, CERTIFICATE, KEY, REVOKED, name_of
from fednpg.engines.sites.revocations import parse_lists
from fednpg.errors import InputError
from fednpg.storage.files import check_replaceable, write_atomically

PEM = serialization.Encoding.PEM
AUTHORITY_DAYS = 3650
_SKEW = timedelta(hours=1)  # how far behind ours a site's clock may be
_RESERVED = ("server", "authority")


def issue(out: Path, hosts: Sequence[str], sites: Sequence[str], days: int) -> list[Path]:
    """Write the folders that `out` lacks, under its authority. Nothing is ever overwritten."""
    for site in sites:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}", site) or site.lower() in _RESERVED:
            raise InputError(
                f"{site!r} cannot name a site: use up to 63 letters, digits, dots, dashes and "
                "underscores, and neither 'server' nor 'authority'"
            )
        if sites.count(site) > 1:
            raise InputError(f"the site {site} is named twice")
        if (out / site).exists():
            raise InputError(f"{out / site} exists; move it away to issue a new certificate")
    names = [_host_name(host) for host in hosts]
    server = out / "server"
    if server.exists():
        if not (out / "authority").exists():
            raise InputError(f"{server} exists, but the authority that signed it is not in {out}")
        covered = _certificate(server / CERTIFICATE).extensions.get_extension_for_class(
            x509.SubjectAlternativeName
        )
        if not set(names) <= set(covered.value):
            raise InputError(
                f"{server} is for other hosts; move it away to issue a new certificate"
            )
    elif not hosts and not (out / "authority").exists():
        raise InputError("--host must give the name or address at which sites reach the server")

    authority, written = Authority(out / "authority"), []
    if hosts and not server.exists():
        written.append(authority.issue(server, "server", days, names))
        authority.publish(server)
    return written + [authority.issue(out / site, site, days) for site in sites]


def revoke(out: Path, sites: Sequence[str]) -> Path:
    """Revoke every certificate issued so far to these sites. Returns the server's new list."""
    issued = [_certificate(path) for path in sorted(out.glob("authority/issued/*.pem"))]
    if unknown := set(sites) - set(map(name_of, issued)):
        raise InputError(f"{out} issued no certificate to {', '.join(sorted(unknown))}")
    authority = Authority(out / "authority")
    authority.check_list(out / "server")
    authority.revoke([one.serial_number for one in issued if name_of(one) in sites])
    return (
        authority.publish(out / "server")
        if (out / "server").exists()
        else authority.folder / REVOKED
    )


class Authority:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not folder.exists():
            self._create()
        key = serialization.load_pem_private_key((folder / KEY).read_bytes(), password=None)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        self._key, self._certificate = key, _certificate(folder / CERTIFICATE)

    def issue(
        self, folder: Path, name: str, days: float, hosts: Sequence[x509.GeneralName] = ()
    ) -> Path:
        """A certificate with hosts can only serve, and one without can only join."""
        key = _new_key(folder)
        usage = ExtendedKeyUsageOID.SERVER_AUTH if hosts else ExtendedKeyUsageOID.CLIENT_AUTH
        builder = (
            _builder(_subject(name), self._certificate.subject, key, days)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([usage]), critical=False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
                critical=False,
            )
        )
        if hosts:
            builder = builder.add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        certificate = builder.sign(self._key, hashes.SHA256())
        for path in (
            folder / CERTIFICATE,
            self.folder / "issued" / f"{certificate.serial_number:x}.pem",
        ):
            path.write_bytes(certificate.public_bytes(PEM))
        (folder / AUTHORITY).write_bytes(self._certificate.public_bytes(PEM))
        return folder

    def revoke(self, serials: Sequence[int]) -> None:
        now, path = datetime.now(UTC), self.folder / REVOKED
        entries = (
            {it.serial_number: it for it in x509.load_pem_x509_crl(path.read_bytes())}
            if path.exists()
            else {}
        )
        for serial in serials:
            entries.setdefault(serial, x509.RevokedCertificateBuilder(serial, now).build())
        builder = x509.CertificateRevocationListBuilder(
            self._certificate.subject,
            now - _SKEW,
            now + timedelta(AUTHORITY_DAYS),
            [],
            list(entries.values()),
        )
        write_atomically(path, builder.sign(self._key, hashes.SHA256()).public_bytes(PEM))

    def check_list(self, server: Path) -> None:
        """The server's list may be replaced only if it is all this authority's."""

        def is_ours(path: Path) -> bool:
            with suppress(ValueError):
                lists = parse_lists(path.read_bytes())
                return all(it.is_signature_valid(self._key.public_key()) for it in lists)
            return False

        check_replaceable(server / REVOKED, "a revocation list", is_ours)

    def publish(self, server: Path) -> Path:
        if (self.folder / REVOKED).exists():
            write_atomically(server / REVOKED, (self.folder / REVOKED).read_bytes())
        return server / REVOKED

    def _create(self) -> None:
        key = _new_key(self.folder)
        (self.folder / "issued").mkdir()
        name = _subject(f"fednpg authority {os.urandom(4).hex()}")
        signing = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        certificate = (
            _builder(name, name, key, AUTHORITY_DAYS)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(signing, critical=True)  # of certificates and revocation lists
            .sign(key, hashes.SHA256())
        )
        (self.folder / CERTIFICATE).write_bytes(certificate.public_bytes(PEM))


def _new_key(folder: Path) -> ec.EllipticCurvePrivateKey:
    folder.mkdir(mode=0o700, parents=True)
    key = ec.generate_private_key(ec.SECP256R1())
    (folder / KEY).touch(mode=0o600, exist_ok=False)
    (folder / KEY).write_bytes(
        key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return key


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, days: float
) -> x509.CertificateBuilder:
    start = datetime.now(UTC) - _SKEW
    return x509.CertificateBuilder(
        issuer,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        start,
        start + _SKEW + timedelta(days),
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


def _certificate(path: Path) -> x509.Certificate:
    return x509.load_pem_x509_certificate(path.read_bytes())


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,253}", host):
            raise InputError(f"--host takes a name or an address, with no port: {host!r}") from None
        return x509.DNSName(host.lower())
