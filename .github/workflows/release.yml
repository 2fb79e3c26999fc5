name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: scripts/release
      - run: sudo apt-get update && sudo apt-get install --yes --no-install-recommends wine wine64
      # The next job covers x86-64 Linux, whose CUDA torches would fill this runner's disk.
      - run: scripts/check_release -k "test_recipes or test_windows or test_arm"
      - uses: actions/upload-artifact@v6
        with:
          name: dist
          path: dist
      - uses: actions/upload-artifact@v6
        with:
          name: native
          path: |
            build/release/linux
            build/release/linux-aarch64
            build/release/windows

  cibuildwheel:
    needs: build
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, windows-2022]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v7
        with:
          name: native
          path: build/release
      - run: python -m pip install --constraint wheels/requirements.txt cibuildwheel
      - run: python -m cibuildwheel

  attach:
    if: github.ref_type == 'tag'
    needs: cibuildwheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      GH_REPO: ${{ github.repository }}
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: dist
          path: dist
      - run: |
          gh release view "$GITHUB_REF_NAME" || gh release create "$GITHUB_REF_NAME" --verify-tag
          gh release upload "$GITHUB_REF_NAME" dist/*
