def describe_version() -> str:
    from importlib import metadata  # slow to import

    try:
        return f"ampflash {metadata.version('ampflash')}"
    except metadata.PackageNotFoundError:
        return "ampflash, run from its source without being installed"
