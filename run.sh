#!/usr/bin/env bash
# Installs ampflash if need be, and serves. Takes the flags of `ampflash serve`, or --demo.
set -euo pipefail
checkout=$(dirname "$0")
"$checkout/scripts/install.sh"
exec "$checkout/.venv/bin/python" -m ampflash.quickstart "$@"
