"""Throwaway certificates for TLS on loopback."""

import subprocess
from pathlib import Path
from typing import NamedTuple


class Certificate(NamedTuple):
    cert: Path
    key: Path
    ca: Path


def make_certificate(folder):
    """Write a new authority, and a certificate it signed for localhost and 127.0.0.1, into `folder`."""
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    # Our own configuration: the system's adds extensions that differ from machine to machine.
    (folder / "openssl.cnf").write_text(
        "[req]\ndistinguished_name = name\n[name]\n"
        "[ca]\nbasicConstraints = critical,CA:TRUE\nkeyUsage = critical,keyCertSign\n"
        "subjectKeyIdentifier = hash\n"
        "[leaf]\nbasicConstraints = CA:FALSE\nextendedKeyUsage = serverAuth,clientAuth\n"
        "subjectAltName = DNS:localhost,IP:127.0.0.1\nauthorityKeyIdentifier = keyid\n"
    )
    request = "req -config openssl.cnf -nodes -newkey rsa:2048"
    for command in (
        f"{request} -x509 -days 2 -extensions ca -subj /CN=test-ca -keyout ca.key -out ca.crt",
        f"{request} -subj /CN=localhost -keyout server.key -out server.csr",
        "x509 -req -days 2 -in server.csr -CA ca.crt -CAkey ca.key -set_serial 1"
        " -extfile openssl.cnf -extensions leaf -out server.crt",
    ):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    return Certificate(folder / "server.crt", folder / "server.key", folder / "ca.crt")
