{% set is_native = pack_of(cookiecutter).is_native -%}
# Uploads the pack when you publish a release on GitHub. It needs no token: first add a trusted publisher to your
# account on the package index, with this repository, the workflow publish.yml and the environment pypi.
name: Publish

on:
  release:
    types: [published]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yml

  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Look for a licence
        run: |
          if grep -q "No licence has been chosen yet" LICENSE; then
            echo "::error::Put your licence in the file LICENSE before you publish."
            exit 1
          fi
      - run: pipx run build{{ " --sdist" if is_native else "" }}
      - uses: actions/upload-artifact@v6
        with:
          name: dist
          path: dist/
{%- if is_native %}{% raw %}

  wheels:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: pipx run cibuildwheel --output-dir dist  # its settings are in pyproject.toml
      - uses: actions/upload-artifact@v6
        with:
          name: dist-${{ matrix.runner }}
          path: dist/
{%- endraw %}{% endif %}

  # Only this job may ask for the right to upload, and it runs none of the pack's code.
  publish:
    needs: [test, build{{ ", wheels" if is_native else "" }}]
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          pattern: dist*
          merge-multiple: true
          path: dist/
      - uses: pypa/gh-action-pypi-publish@release/v1
