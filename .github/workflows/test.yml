name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    # Debian, whose packages scripts/test installs. Ubuntu's Chromium is a snap.
    container:
      image: rust:1.100-bookworm
      # To reap the children of servers that the tests kill, and for the browser.
      options: --init --shm-size 1g
    steps:
      - uses: actions/checkout@v7
        with: { persist-credentials: false }
      - uses: actions/setup-node@v7
        with: { node-version: 26 }
      - uses: mamba-org/setup-micromamba@v3
        with: { init-shell: none }
      - run: rustup component add clippy rustfmt
      - run: scripts/install-packages python3-pip:pip3
      - run: scripts/test

  packages:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
        # Cargo cannot install from a shallow clone.
        with: { persist-credentials: false, fetch-depth: 0 }
      - run: rustup toolchain install 1.100 --profile minimal && rustup default 1.100
      - run: scripts/test-packages

  compose:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v7
        with: { persist-credentials: false }
      - run: echo "DB_PASSWORD=$(openssl rand -hex 16)" >.env
      - run: docker compose up --build --wait
      - name: Both nodes share one limit, and reach the database
        shell: bash
        run: |
          curl -fsS -d '{"key":"alice","cost":100}' localhost:8080/check | jq -e '.allowed'
          curl -fsS -d '{"key":"alice","cost":100}' localhost:8082/check | jq -e '.reason == "limit"'
          curl -fsS localhost:8080/health | jq -e '.status == "ok"'
      - if: failure()
        run: docker compose logs
