# The tools are those of the active environment, so that a commit and .ci/run agree.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format
        language: system
        types: [python]
      - id: lint-imports
        name: layers
        entry: lint-imports --no-cache
        language: system
        files: ^(tokendraw/|pyproject\.toml$)
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^(tokendraw/|pyproject\.toml$)
        pass_filenames: false
