# Sourced by the other scripts. Activates the project's venv, and first builds it if pyproject.toml has changed.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${KVCONFORM_VENV:-$root/.venv}

if ! cmp -s "$root/pyproject.toml" "$venv/pyproject.toml"; then
    echo "Setting up $venv" >&2
    "${PYTHON:-python3}" -m venv "$venv"
    # The torch that SGLang 0.5.19 requires. The package itself takes any from 2.7 on.
    "$venv/bin/pip" install --quiet --disable-pip-version-check torch==2.13.0
    "$venv/bin/pip" install --quiet --disable-pip-version-check --editable "$root[triton,transformers,dev]"
    cp "$root/pyproject.toml" "$venv/pyproject.toml"
fi
export PATH="$venv/bin:$PATH"
