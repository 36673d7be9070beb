"""Signing the public keys of secure aggregation, which pass from site to site through the server.

Each site signs its public key with its certificate's key, so that the server cannot swap it. The
signature also covers a digest of the run's settings, so that the server cannot tell one site to add
less noise than its peers count on.
"""

from collections.abc import Sequence
from typing import Any

import msgpack
from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key
from cryptography.x509 import verification
from cryptography.x509.oid import ExtendedKeyUsageOID
from cryptography.x509.verification import Criticality, ExtensionPolicy

from fednpg.aggregation.masks import Identity, Key
from fednpg.engines.grpc.credentials import AUTHORITY, Credentials, Revocations, name_of
from fednpg.errors import InputError

# All that is signed starts with this, so that no signature for another purpose can pass as one.
_PURPOSE = b"fednpg key for masks\0"


class CertifiedIdentity(Identity):
    """A party that proves its public key by its certificate, and asks the same of every site.

    Args:
        credentials: The party's key and certificates.
        revocations: The certificates that it no longer accepts.
        settings_digest: The digest of the run's settings, as this party was told them.
        min_sites: The fewest sites in any sum that it adds to.
    """

    def __init__(
        self,
        credentials: Credentials,
        revocations: Revocations,
        settings_digest: bytes,
        min_sites: int = 1,
    ) -> None:
        self._credentials = credentials
        self._revocations = revocations
        self._settings_digest = settings_digest
        self.min_sites = min_sites

    def sign(self, key: bytes) -> bytes:
        """Pack a public key with the settings' digest, a signature and our certificates."""
        private_key: Any = load_pem_private_key(self._credentials.key, password=None)
        statement = _PURPOSE + self._settings_digest + key
        signature = private_key.sign(statement, *_signature_scheme(private_key))
        chain = x509.load_pem_x509_certificates(self._credentials.chain)
        pem = b"".join(certificate.public_bytes(Encoding.PEM) for certificate in chain)
        return bytes(msgpack.packb([key, self._settings_digest, signature, pem]))

    def verify(self, signed: bytes) -> tuple[str, bytes]:
        """Return the name of the site that signed a key, and the key.

        Raise `InputError` unless the signer is a site in good standing, with the same settings.
        """
        try:
            key, settings_digest, signature, pem = msgpack.unpackb(signed)
            certificate, *above = x509.load_pem_x509_certificates(pem)
            public_key: Any = certificate.public_key()
            statement = _PURPOSE + settings_digest + key
            public_key.verify(signature, statement, *_signature_scheme(public_key))
        except (ValueError, TypeError, AttributeError, InvalidSignature, UnsupportedAlgorithm):
            raise InputError("a public key is not signed by its certificate's key") from None
        name = name_of(certificate)
        self._check_certificate(name, certificate, above)
        if settings_digest != self._settings_digest:
            raise InputError(f"the site {name!r:.70} was told other settings, or another run's")
        return name, key

    def check(self, signed: bytes, name: str) -> None:
        """Raise `InputError` unless a signed key is the named site's, and the others can use it.

        The server calls this before it passes a key on, since one bad key must not end the others.
        """
        signer, key = self.verify(signed)
        if signer != name:
            raise InputError("a signed public key is another site's")
        Key().pair(key)

    def _check_certificate(
        self, name: str, certificate: x509.Certificate, above: Sequence[x509.Certificate]
    ) -> None:
        """Raise `InputError` unless our authority vouches for a site, and has not revoked it."""
        try:
            self._verifier().verify(certificate, list(above))
        except verification.VerificationError:
            raise InputError(
                f"{self._credentials.folder / AUTHORITY} does not vouch for {name!r:.70} as a "
                "site; for secure aggregation, it must hold the authority of every site"
            ) from None
        self._revocations.refresh()
        fault = self._revocations.fault(self._revocations.chain(certificate, above))
        if fault:
            raise InputError(f"the site {name!r:.70} may not be in a sum: {fault}")

    def _verifier(self) -> verification.ClientVerifier:
        """Build a verifier as lenient as gRPC's TLS, so that a user's own authority passes too."""
        lenient = ExtensionPolicy.permit_all()
        authority_policy = lenient.require_present(
            x509.BasicConstraints, Criticality.AGNOSTIC, None
        )
        site_policy = lenient.may_be_present(
            x509.ExtendedKeyUsage, Criticality.AGNOSTIC, _check_is_for_clients
        )
        authorities = x509.load_pem_x509_certificates(self._credentials.authority)
        builder = verification.PolicyBuilder().store(verification.Store(authorities))
        builder = builder.extension_policies(ca_policy=authority_policy, ee_policy=site_policy)
        return builder.build_client_verifier()


def _check_is_for_clients(_: object, __: object, usages: x509.ExtendedKeyUsage | None) -> None:
    """Refuse a certificate whose listed uses do not include that of a TLS client."""
    if usages is not None and ExtendedKeyUsageOID.CLIENT_AUTH not in usages:
        raise ValueError("it is a server's")


def _signature_scheme(key: object) -> tuple[object, ...]:
    """Return the last arguments of a key's `sign` or `verify`, which depend on its kind."""
    if isinstance(key, rsa.RSAPrivateKey | rsa.RSAPublicKey):
        return padding.PSS(padding.MGF1(SHA256()), padding.PSS.DIGEST_LENGTH), SHA256()
    return (ec.ECDSA(SHA256()),)
