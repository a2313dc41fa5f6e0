# Sourced by run and test. `set_up EXTRAS` makes .venv, and installs again only when the requirements have changed.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv="$root/.venv"

new_enough() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

find_python() {
    local python
    for python in ${PYTHON:-python3 python3.11 python3.12 python3.13}; do
        if new_enough "$python"; then
            echo "$python"
            return
        fi
    done
    echo "tpuchat needs Python 3.11 or newer, and ${PYTHON:-python3} is $("${PYTHON:-python3}" -V 2>&1)." >&2
    echo "Install one (sudo apt install python3.11 python3.11-venv), or name one: PYTHON=/path/to/python3.11" >&2
    return 1
}

set_up() {
    local extras=$1 python wanted
    wanted=$(cat "$root/pyproject.toml" "$root/constraints.txt" <(echo "$root") | cksum)
    local stamp="$venv/installed-${extras:-base}"
    if [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ]; then
        return
    fi
    if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
        python=$(find_python) || exit 1
        "$python" -m venv --clear "$venv" >&2 || exit 1
    fi
    echo "Installing tpuchat into $venv. The first time takes a few minutes." >&2
    "$venv/bin/python" -m pip install --quiet -c "$root/constraints.txt" -e "$root${extras:+[$extras]}" >&2 </dev/null || exit 1
    echo "$wanted" >"$stamp"
}

has_tpu_chips() {
    local device
    for device in "${1:-}"/sys/bus/pci/devices/*; do
        # The ids of tpuchat/chips.py. Google's network cards have the same vendor.
        case "$(cat "$device/vendor" "$device/device" 2>/dev/null | tr '\n' ' ')" in
            "0x1ae0 0x005e " | "0x1ae0 0x0062 " | "0x1ae0 0x0063 " | "0x1ae0 0x006f " | "0x1ae0 0x0076 ") return 0 ;;
        esac
    done
    return 1
}
