"""The installed package's version."""


def installed_version() -> str | None:
    from importlib import metadata  # slow to import

    try:
        return metadata.version("ampflash")
    except metadata.PackageNotFoundError:
        return None


def describe_version() -> str:
    version = installed_version()
    return f"ampflash {version}" if version else "ampflash, run from its source without being installed"
