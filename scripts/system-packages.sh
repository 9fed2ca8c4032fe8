#!/bin/sh
# Installs each named package whose program is not on PATH, with the system package manager.
set -eu

has_command() { command -v "$1" >/dev/null 2>&1; }

missing_packages=""
for name in "$@"; do
    case "$name" in
        redis) has_command redis-server ;;
        bubblewrap) has_command bwrap ;;
        iproute2) has_command ip ;;
        *) has_command "$name" ;;
    esac || missing_packages="$missing_packages $name"
done
[ -n "$missing_packages" ] || exit 0

sudo_prefix=""
[ "$(id -u)" = 0 ] || sudo_prefix="sudo"
echo "Installing:$missing_packages"
if has_command apt-get; then
    $sudo_prefix apt-get update -qq
    $sudo_prefix env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        $(echo "$missing_packages" | sed 's/redis/redis-server/') >/dev/null
elif has_command dnf; then
    $sudo_prefix dnf install -y -q $(echo "$missing_packages" | sed 's/iproute2/iproute/')
elif has_command brew; then
    brew install $missing_packages
else
    echo "No supported package manager was found. Install these packages manually:$missing_packages" >&2
    exit 1
fi
