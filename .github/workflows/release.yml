# Publishes the binaries, the CVM image's measurements, and signed provenance for all of them.
name: Release
on:
  push:
    tags: ["v*"]
permissions: {}

jobs:
  linux:
    runs-on: ubuntu-24.04
    # The binary is an input to the image, so it is built where anyone can build it again.
    container:
      image: debian:12
      options: --privileged
    permissions:
      contents: read
    steps:
      - run: apt-get update -q && apt-get install -qy --no-install-recommends ca-certificates git
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: scripts/build-assets
      - run: test "$(target/release/umbra --version)" = "umbra ${GITHUB_REF_NAME#v}"
      - uses: actions/upload-artifact@v4
        with:
          name: linux
          path: target/assets

  macos:
    runs-on: macos-15
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: |
          rustup default "$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)"
          cargo build --release --locked --package umbra
          mv target/release/umbra "umbra-macos-$(uname -m)"
      - uses: actions/upload-artifact@v4
        with:
          name: macos
          path: umbra-macos-*

  publish:
    needs: [linux, macos]
    runs-on: ubuntu-24.04
    permissions:
      attestations: write
      contents: write
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: sums=$(sha256sum -- *) && echo "$sums" >SHA256SUMS
      - uses: actions/attest-build-provenance@v2
        with:
          subject-path: "*"
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes -- *
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
