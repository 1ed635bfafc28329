"""A cluster's certificate authority. The owner makes it, and its key stays in the owner's process and the controller's.

It signs the identities in the cluster's secrets (`wire/tls.py`). It also signs one for each node as its agent calls,
because Ray's gRPC checks that a certificate names the address that it has called.
"""

import datetime
import ipaddress
from collections.abc import Iterable

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key
from cryptography.x509.oid import NameOID

from ..wire.messages.agent import Certificate

CLOCK_SKEW = datetime.timedelta(days=2)
LIFE = datetime.timedelta(days=3650)  # a cluster has no planned end, and the key ends with it
LOOPBACK_ADDRESSES = ("127.0.0.1", "::1")


def create() -> str:
    """Returns a new authority's key and certificate, as PEM text."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = _name("zoo_cluster authority")
    draft = _draft(name, name, key).add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    return _key_text(key) + _text(draft.sign(key, hashes.SHA256()))


def issue(authority: str, ips: Iterable[str] = ()) -> Certificate:
    """Returns a new key, with a certificate for these addresses and for loopback."""
    own_key = load_pem_private_key(authority.encode(), password=None)
    assert isinstance(own_key, ec.EllipticCurvePrivateKey)
    own_certificate = x509.load_pem_x509_certificate(authority.encode())
    key = ec.generate_private_key(ec.SECP256R1())
    addresses = [x509.IPAddress(ipaddress.ip_address(ip)) for ip in (*ips, *LOOPBACK_ADDRESSES)]
    names = x509.SubjectAlternativeName([x509.DNSName("localhost"), *addresses])
    draft = _draft(_name("zoo_cluster node"), own_certificate.subject, key).add_extension(names, critical=False)
    return Certificate(_key_text(key), _text(draft.sign(own_key, hashes.SHA256())), _text(own_certificate))


def issue_identity(authority: str) -> str:
    issued = issue(authority)
    return issued.key + issued.certificate + issued.authority


def _draft(subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.timezone.utc)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - CLOCK_SKEW,
        not_valid_after=now + LIFE,
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _key_text(key: ec.EllipticCurvePrivateKey) -> str:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()


def _text(certificate: x509.Certificate) -> str:
    return certificate.public_bytes(Encoding.PEM).decode()
