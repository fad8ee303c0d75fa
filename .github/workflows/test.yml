name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", make: "test test-slow PIN=jax==0.10.2" }
          - { python: "3.12", make: "test test-slow docs" }
          - { python: "3.13", make: "test-core" }
          - { python: "3.12", make: "test-trainers" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: make ${{ matrix.make }}
