#!/usr/bin/env bash
# Builds the release into dist/: an archive for each platform, a .deb for each
# Linux one, and their checksums. VERSION and PLATFORMS override the defaults.
set -euo pipefail
cd "$(dirname "$0")/.."
umask 022

platforms=${PLATFORMS:-linux/amd64 linux/arm64 darwin/amd64 darwin/arm64}
if [ -z "${VERSION:-}" ]; then
  if tag=$(git describe --tags --match 'v[0-9]*' 2>/dev/null); then
    VERSION=${tag#v}
  else
    VERSION=0.0.0+$(git rev-parse --short HEAD 2>/dev/null || echo source)
  fi
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
rm -rf dist
mkdir dist

build() { # OS ARCH OUTPUT
  CGO_ENABLED=0 GOOS=$1 GOARCH=$2 go build -trimpath \
    -ldflags "-s -w -X waybill/internal/cli.version=$VERSION" -o "$3" ./cmd/waybill
}

# What the binary writes about itself is the same on every platform.
describe() {
  local waybill=$work/host share=$work/share
  build "$(go env GOHOSTOS)" "$(go env GOHOSTARCH)" "$waybill"
  mkdir -p "$share"/{man/man1,bash-completion/completions,zsh/vendor-completions,fish/vendor_completions.d,doc/waybill,waybill}
  "$waybill" man "$share/man/man1"
  gzip -9n "$share"/man/man1/*.1
  "$waybill" completion bash >"$share/bash-completion/completions/waybill"
  "$waybill" completion zsh >"$share/zsh/vendor-completions/_waybill"
  "$waybill" completion fish >"$share/fish/vendor_completions.d/waybill.fish"
  "$waybill" init -c "$work/waybill.yaml" >/dev/null
  cp packaging/alerts.yml packaging/dashboard.json "$share/waybill"
  cp -R README.md docs "$share/doc/waybill"
}

deb() { # ARCH BINARY
  local root=$work/deb-$1
  mkdir -p "$root"/{DEBIAN,usr/bin,lib/systemd/system,etc/waybill}
  cp "$2" "$root/usr/bin/waybill"
  cp -R "$work/share" "$root/usr/share"
  install -m 644 packaging/waybill.service "$root/lib/systemd/system"
  sed 's|^data_dir: \./waybill-data  |data_dir: /var/lib/waybill|' "$work/waybill.yaml" >"$root/etc/waybill/waybill.yaml"
  chmod 640 "$root/etc/waybill/waybill.yaml"
  install -m 755 packaging/deb/{postinst,prerm,postrm} "$root/DEBIAN"
  echo /etc/waybill/waybill.yaml >"$root/DEBIAN/conffiles"
  sed -e "s/@VERSION@/$VERSION/; s/@ARCH@/$1/; s/@SIZE@/$(du -sk "$root" | cut -f1)/" packaging/deb/control >"$root/DEBIAN/control"
  dpkg-deb --root-owner-group -Zgzip --build "$root" "dist/waybill_${VERSION}_$1.deb" >/dev/null
}

describe
for platform in $platforms; do
  os=${platform%/*} arch=${platform#*/}
  name=waybill_${VERSION}_${os}_$arch
  echo "building $name" >&2
  build "$os" "$arch" "$work/$name/waybill"
  cp -R "$work/share" "$work/$name"
  tar -C "$work" -czf "dist/$name.tar.gz" "$name"
  if [ "$os" = linux ]; then
    if command -v dpkg-deb >/dev/null; then
      deb "$arch" "$work/$name/waybill"
    else
      echo "no .deb for $arch: dpkg-deb is not installed" >&2
    fi
  fi
done

cd dist
if command -v sha256sum >/dev/null; then sha256sum waybill_*; else shasum -a 256 waybill_*; fi >SHA256SUMS
ls
