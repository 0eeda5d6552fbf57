# Sourced by scripts that need SGLang. Activates a venv that has release $SGLANG_VERSION, and first builds it.
# The value `newest` takes the latest release at the time when the venv is built.
# SGLang needs torchvision, and so another torch than the project's venv has.
# KVCONFORM_SGLANG_VENV names a venv that is ready. It is used as it is.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
SGLANG_VERSION=${SGLANG_VERSION:-0.5.19}
venv=${KVCONFORM_SGLANG_VENV:-$root/.venv-sglang-$SGLANG_VERSION}
recipe() { cat "$root/pyproject.toml" "$root/scripts/sglang-requirements.txt"; }

if [[ -z ${KVCONFORM_SGLANG_VENV:-} ]] && ! recipe | cmp -s - "$venv/recipe"; then
    echo "Setting up $venv" >&2
    "${PYTHON:-python3}" -m venv "$venv"
    pip=("$venv/bin/pip" install --quiet --disable-pip-version-check)
    # The scheduler of 1.0.1 does not import with the transformers that the earlier releases use.
    transformers=$([[ $SGLANG_VERSION == 0.* ]] && echo 5.12.1 || echo 5.19.0)
    "${pip[@]}" --requirement "$root/scripts/sglang-requirements.txt" "transformers==$transformers" --editable "$root[triton]"
    # Its own list has GPU kernels and pins that its memory layer does not need.
    "${pip[@]}" --no-deps --upgrade "sglang$([[ $SGLANG_VERSION == newest ]] || echo "==$SGLANG_VERSION")"
    recipe >"$venv/recipe"
fi
export PATH="$venv/bin:$PATH"
