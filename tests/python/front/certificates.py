import subprocess


def certify(folder, name, *encryption):
    """Writes a self-signed certificate for 127.0.0.1 and its key, and returns their paths."""
    certificate, key = str(folder / f"{name}.pem"), str(folder / f"{name}.key")
    request = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-days", "1"]
    request += ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1", *(encryption or ["-nodes"])]
    subprocess.run([*request, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key
