"""Certificates for Ray's TLS, from the `openssl` command."""

import shutil
import subprocess

import pytest

_NEW = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"


def issue(folder):
    """Makes a CA and a certificate for loopback, and returns the variables that turn TLS on."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    for line in (
        f"-subj /CN={folder.name} -keyout ca.key -out ca.crt",
        "-subj /CN=node -keyout node.key -out node.crt -CA ca.crt -CAkey ca.key "
        "-addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1,DNS:localhost",
    ):
        command = f"openssl {_NEW} {line}".split()
        subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=60)
    return {
        "RAY_USE_TLS": "1",
        "RAY_TLS_SERVER_CERT": str(folder / "node.crt"),
        "RAY_TLS_SERVER_KEY": str(folder / "node.key"),
        "RAY_TLS_CA_CERT": str(folder / "ca.crt"),
    }
