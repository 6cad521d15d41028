# Sourced by the other tools: creates virtual environments, and keeps them up to date.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

find_python() {
    local candidate
    for candidate in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11 python}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "Python 3.11 or later is needed. Set PYTHON if it goes by another name." >&2
    return 1
}

# ensure_venv FOLDER PIP_ARGUMENT...: installs again only when setup.cfg or the arguments change.
ensure_venv() {
    local folder=$1 python stamp
    shift
    stamp="$folder/.installed-$({ echo "$@"; cat "$root/setup.cfg"; } | cksum | cut -d' ' -f1)"
    [ -e "$stamp" ] && return
    echo "Installing into $folder ..." >&2
    if [ ! -x "$folder/bin/pip" ]; then
        python=$(find_python)
        "$python" -m venv "$folder" >&2
    fi
    if ! "$folder/bin/python" -m pip install "$@" >"$folder/install.log" 2>&1; then
        cat "$folder/install.log" >&2
        return 1
    fi
    touch "$stamp"
}

# Nova and Placement have an environment of their own, for the benchmarks and tools/test-nova.
ensure_peers() {
    ensure_venv "$root/.peers" nova==34.0.0 openstack-placement==16.0.0 PyMySQL
}
