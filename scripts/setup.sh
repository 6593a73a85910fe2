#!/usr/bin/env bash
# Installs whichever of the named things this machine lacks. It never asks for input.
#
#   postgres     PostgreSQL's server programs, from the system's packages
#   postgres18   PostgreSQL 18 from conda-forge, if micromamba is installed
#   test-tools   what the tests talk to: PgBouncer, etcd, Chromium, jq, promtool, SeaweedFS, DuckDB
#   linter       golangci-lint
set -euo pipefail
shopt -s nullglob

prefix=/opt
[ -w $prefix ] || prefix=$(cd "$(dirname "$0")/.." && pwd)/.tools
tools=$prefix/waybill-tools
PATH=$PATH:/usr/sbin:/opt/waybill-tools/bin:$tools/bin

say() { echo "setup: $*" >&2; }
fail() { say "$@"; exit 1; }
have() { command -v "$1" >/dev/null; }

may_be_root() { [ "$(id -u)" = 0 ] || sudo -n true 2>/dev/null; }
as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo -n "$@"; fi; }

apt_updated=
apt_update() {
  [ -n "$apt_updated" ] || as_root apt-get update -qq || say "apt-get update failed; trying the lists at hand"
  apt_updated=yes
}

apt_install() {
  say "installing $*"
  apt_update
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    -o DPkg::Lock::Timeout=120 "$@" >/dev/null
}

# conda_install DIR PACKAGE...
conda_install() {
  local verb=create
  [ ! -d "$1/conda-meta" ] || verb=install
  say "installing ${*:2} in $1"
  micromamba "$verb" -y -q -p "$1" -c conda-forge "${@:2}" >/dev/null
}

# Prints the major version of each server found, in the places where Waybill looks.
postgres_versions() {
  local folder extra
  IFS=: read -ra extra <<<"${WAYBILL_PG_BIN:-}:$PATH"
  for folder in /usr/lib/postgresql/*/bin /usr/pgsql-*/bin /usr/libexec/postgresql* /usr/local/pgsql/bin \
    {/opt,"$prefix"}/waybill-pg/*/bin {/opt/homebrew,/usr/local}/opt/postgresql@*/bin \
    /Applications/Postgres.app/Contents/Versions/*/bin "${extra[@]}"; do
    if [ -x "$folder/initdb" ]; then "$folder/initdb" --version | sed -E 's/.*\) ([0-9]+).*/\1/'; fi
  done
}

postgres() {
  [ -z "$(postgres_versions)" ] || return 0
  if have apt-get && may_be_root; then
    apt_install postgresql
  elif have dnf && may_be_root; then
    as_root dnf install -y -q postgresql-server postgresql-contrib
  elif have apk && may_be_root; then
    as_root apk add -q postgresql postgresql-contrib
  elif have brew; then
    brew install postgresql@18
  elif have micromamba; then
    postgres18
  else
    fail "PostgreSQL's server programs are missing, and installing them needs root." \
      "Install your system's postgresql package, or set WAYBILL_PG_BIN to the folder that holds initdb."
  fi
}

postgres18() {
  ! grep -qx 18 <<<"$(postgres_versions)" || return 0
  if have micromamba; then
    conda_install "$prefix/waybill-pg/18" postgresql=18
  else
    say "no PostgreSQL 18 and no micromamba to install it; going on with the versions at hand"
  fi
}

# Debian ships promtool with a server that would start by itself, so take just the one file.
promtool_from_debian() {
  local work
  say "installing promtool in $tools"
  if may_be_root; then apt_update; fi
  work=$(mktemp -d)
  chmod 777 "$work" # apt downloads as a user of its own
  (cd "$work" && apt-get download -qq prometheus && dpkg-deb --fsys-tarfile ./*.deb | tar -x ./usr/bin/promtool)
  mkdir -p "$tools/bin"
  mv "$work/usr/bin/promtool" "$tools/bin/"
  rm -rf "$work"
}

# missing PROGRAM=PACKAGE... prints the packages of the programs that are not installed.
missing() {
  local pair
  for pair; do have "${pair%=*}" || echo "${pair#*=}"; done
}

test_tools() {
  local system conda left
  system=$(missing pgbouncer=pgbouncer etcd=etcd-server chromium=chromium jq=jq)
  conda=$(missing weed=seaweedfs duckdb=duckdb-cli)
  # shellcheck disable=SC2086 # lists of package names
  {
    if [ -n "$conda" ] && have micromamba; then conda_install "$tools" $conda; fi
    if [ -n "$system" ] && have apt-get && may_be_root; then apt_install $system; fi
  }
  if ! have promtool && have apt-get; then promtool_from_debian; fi
  left=$(missing pgbouncer=PgBouncer etcd=etcd chromium=Chromium jq=jq promtool=promtool weed=SeaweedFS duckdb=DuckDB)
  [ -z "$left" ] || say "could not install ${left//$'\n'/, }; the tests that use them will fail until they are on PATH"
}

linter() {
  ! have golangci-lint || return 0
  have micromamba || fail "install golangci-lint 2.12 or later, or micromamba so that this script can"
  conda_install "$tools" golangci-lint=2.12
}

[ $# -gt 0 ] || fail "name what to install: postgres, postgres18, test-tools or linter"
for thing; do
  case $thing in
    postgres | postgres18 | linter) "$thing" ;;
    test-tools) test_tools ;;
    *) fail "cannot install $thing; choose postgres, postgres18, test-tools or linter" ;;
  esac
done
