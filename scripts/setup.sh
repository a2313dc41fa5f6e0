# Sourced by run and test. `set_up EXTRAS` makes .venv, and installs again only when the requirements have changed.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv="$root/.venv"

say() {
    printf '%s\n' "$@" >&2
}

# `works PYTHON MODULE`: whether tpuchat can run on this Python, and it has the module that installs packages.
# Ubuntu 22.04's python3.11 is a release candidate, on which `import torch` fails. torch_tpu has no wheel past 3.14.
works() {
    "$1" -c "
import ctypes, sqlite3, ssl, sys, $2
sys.exit(not ((3, 11) <= sys.version_info < (3, 15) and sys.version_info.releaselevel == 'final'))" 2>/dev/null
}

make_venv() {
    local python
    for python in "${PYTHON:-python3}" python3.12 python3.13 python3.11 python3.14; do
        if works "$python" ensurepip; then
            "$python" -m venv --clear "$venv" >&2
            return
        elif [ -n "${PYTHON:-}" ]; then
            say "tpuchat needs a final release of Python 3.11 to 3.14, with its venv, sqlite3 and ssl modules." \
                "PYTHON is $PYTHON: $("$PYTHON" -V 2>&1). Name another, or unset PYTHON to have one found or fetched."
            return 1
        fi
    done
    make_venv_with_uv && return
    say "No Python could be fetched. Install uv (https://docs.astral.sh/uv/) and check the network," \
        "or name a Python 3.11 to 3.14 that you have: PYTHON=/path/to/python3.12"
    return 1
}

make_venv_with_uv() {
    local uv tools="$root/.uv"
    say "This host has no Python that tpuchat can use, so uv will fetch Python 3.12."
    if ! uv=$(PATH="$PATH:$tools/bin" command -v uv); then
        python3 -m pip install --quiet --target "$tools" uv >&2 </dev/null || return
        uv="$tools/bin/uv"
    fi
    "$uv" venv --clear --seed --no-project --managed-python --python 3.12 "$venv" >&2 </dev/null
}

pip_install() {
    local quiet=--quiet
    if [ -t 2 ]; then quiet=; fi # A terminal gets pip's progress bars.
    "$venv/bin/python" -m pip install $quiet -c "$root/constraints.txt" "$@" >&2 </dev/null
}

# On Linux, PyPI's torch brings gigabytes of CUDA libraries.
install_torch_for_cpu() {
    say "Installing torch's CPU build, since this host has no GPU. A TPU uses that build too."
    pip_install --no-deps --retries 1 --timeout 15 --index-url https://download.pytorch.org/whl/cpu torch ||
        say "PyTorch's own index did not answer, which is what pip's errors above mean, so torch comes from the default one."
}

set_up() {
    local extras=$1 wanted
    wanted=$(cat "$root/pyproject.toml" "$root/constraints.txt" <(echo "$root") | cksum)
    local stamp="$venv/installed-${extras:-base}"
    if [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && [ -x "$venv/bin/python" ]; then
        return
    fi
    if ! works "$venv/bin/python" pip; then
        if [ -e "$venv" ]; then say "The Python of $venv does not work for tpuchat, so it will be replaced."; fi
        make_venv || exit 1
    fi
    if [ "$(uname -s)" = Linux ] && ! has_gpu; then install_torch_for_cpu; fi
    say "Installing tpuchat${extras:+[$extras]} into $venv. The first time takes a few minutes."
    pip_install -e "$root${extras:+[$extras]}" || exit 1
    echo "$wanted" >"$stamp"
}

# `pci_devices [ROOT]` prints the vendor, device and class of each.
pci_devices() {
    local device
    for device in "${1:-}"/sys/bus/pci/devices/*; do
        echo $(cat "$device/vendor" "$device/device" "$device/class" 2>/dev/null)
    done
}

has_tpu_chips() {
    # The ids of tpuchat/chips.py. Google's network cards have the same vendor.
    grep -qE '^0x1ae0 (0x005e|0x0062|0x0063|0x006f|0x0076)' <<<"$(pci_devices "$@")"
}

has_gpu() {
    [ -e "${1:-}/dev/nvidiactl" ] || [ -e "${1:-}/dev/dxg" ] || grep -q '^0x10de .* 0x03' <<<"$(pci_devices "$@")"
}
