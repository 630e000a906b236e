"""What the launcher runs. Its first argument is the name that the user called the file by."""

import os
import sys

GLIBC = (2, 31)  # llguidance's wheel needs it
_TRUST_STORES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
    f"{sys.prefix}/ssl/cacert.pem",
)


def main() -> None:
    found = os.confstr("CS_GNU_LIBC_VERSION")
    if tuple(map(int, found.split()[1].split(".")[:2])) < GLIBC:
        print(
            "Error: This file needs glibc {}.{}, and this machine has {}.".format(*GLIBC, found),
            file=sys.stderr,
        )
        sys.exit(2)
    # Our OpenSSL does not know where this distribution keeps its certificates.
    if not (os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")):
        os.environ["SSL_CERT_FILE"] = next(filter(os.path.isfile, _TRUST_STORES), "")
    os.environ.setdefault("PATH", os.defpath)  # or gcc, which Triton runs, would not find its linker
    del sys.argv[0]

    from snugllm.__main__ import main as run

    run()


if __name__ == "__main__":
    main()
