#!/bin/sh
# Writes a new Redis password and dashboard token to FILE, which only its owner can read.
set -eu
output_path=${1:?specify the output file, such as .env}

# Hexadecimal needs no escaping in a URL, in Redis's configuration or in an environment file.
generate_secret() { od -An -N24 -tx1 /dev/urandom | tr -d ' \n'; }

password=$(generate_secret)
token=$(generate_secret)
umask 077
set -o noclobber
cat >"$output_path" <<EOF
REDIS_PASSWORD=$password
EVALFLEET_DASHBOARD_TOKEN=$token
EOF
