{% set pack = pack_of(cookiecutter) -%}
{% include cookiecutter.kind ~ "/test.py" -%}
