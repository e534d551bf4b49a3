{% raw -%}
name: Test

on: [push, pull_request, workflow_call]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # uzaLEAT is not in the package index, so its bare name must never reach pip.
      - name: Install uzaLEAT
        env:
          UZALEAT_HOST: ${{ vars.UZALEAT_HOST }}
        run: |
          if [[ "$UZALEAT_HOST" != */* ]]; then
            echo "::error::Set the repository variable UZALEAT_HOST to the address from which pip installs uzaLEAT:" \
              "git+URL, or the URL of a wheel. It is under Settings, Secrets and variables, Actions, Variables."
            exit 1
          fi
          pip install -- "$UZALEAT_HOST"
      - run: pip install '.[test]'
      - run: pytest
{%- endraw %}
