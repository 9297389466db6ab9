"""Write cert.pem and key.pem for mutual TLS authentication between a cluster's processes.

    python cluster/make_certificates.py [DIRECTORY]

Anyone who can read key.pem can run code on the workers. The certificate is self-signed and valid for a year.
"""

import datetime
import os
import sys
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else "tls")
if (output_directory / "key.pem").exists():
    sys.exit(f"{output_directory / 'key.pem'} exists already. Remove it to make a new one.")

key = rsa.generate_private_key(public_exponent=65537, key_size=3072)
name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "formlets cluster")])
now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
builder = x509.CertificateBuilder(
    name, name, key.public_key(), x509.random_serial_number(), now - day, now + 365 * day
)
pem = serialization.Encoding.PEM

os.umask(0o077)
output_directory.mkdir(parents=True, exist_ok=True)
(output_directory / "cert.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
(output_directory / "key.pem").write_bytes(
    key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
)
