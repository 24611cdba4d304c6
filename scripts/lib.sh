# Set-up shared by the scripts beside this file. Source it from the root of the checkout.

say() { printf '==> %s\n' "$*" >&2; }
fail() { printf 'error: %s\n' "$*" >&2; exit 1; }
have() { command -v "$1" >/dev/null 2>&1; }

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# once STAMP KEY COMMAND...: run the command unless it last succeeded with this key.
once() {
    local stamp=$1 key=$2
    shift 2
    [ "$(cat "$stamp" 2>/dev/null)" = "$key" ] && return
    "$@"
    mkdir -p "$(dirname "$stamp")"
    printf '%s\n' "$key" >"$stamp"
}

# find_python MINOR: print the path of a Python that is 3.MINOR or newer.
find_python() {
    local candidate
    for candidate in python3 python3.{11..19} python "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python; do
        "$candidate" -c "import sys; sys.exit(1) if sys.version_info < (3, $1) else print(sys.executable)" \
            2>/dev/null && return
    done
    return 1
}

# apt_install PACKAGE...: install Debian packages, and leave none of their services running or enabled.
apt_install() (
    have apt-get || fail "missing: $*. Install them with your package manager, then run this again.
  macOS:  brew install postgresql pgbouncer redis rabbitmq node openssl && brew install --cask chromium
  Fedora: sudo dnf install postgresql-server postgresql-contrib pgbouncer redis rabbitmq-server nodejs npm chromium openssl"
    [ "$(id -u)" = 0 ] || have sudo || fail "missing: $*. As root, run: apt-get install $*"
    say "Installing Debian packages: $*"
    as_root apt-get update -qq || say "apt-get update failed; trying the package lists already here"
    # Debian starts a service on installing it unless this hook forbids that.
    hook=/usr/sbin/policy-rc.d
    if [ ! -e $hook ]; then
        trap 'as_root rm -f $hook' EXIT
        printf '#!/bin/sh\nexit 101\n' | as_root tee $hook >/dev/null
        as_root chmod +x $hook
    fi
    services=
    for package in "$@"; do
        case $package in
            redis-server | rabbitmq-server | postgresql | pgbouncer) dpkg -s "$package" >/dev/null 2>&1 || services+=" $package" ;;
        esac
    done
    if [[ $services = *rabbitmq* ]] && ! have epmd; then services+=" epmd.socket epmd.service"; fi
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
    if [ -n "$services" ] && [ -d /run/systemd/system ]; then
        say "Disabling the system services:$services (the tests start their own)"
        as_root systemctl disable --now $services || say "Could not disable them all"
    fi
)

# make_venv FOLDER PYTHON
make_venv() {
    "$2" -c 'import ensurepip' 2>/dev/null ||
        apt_install "$("$2" -c 'import sys; print("python3.%d-venv" % sys.version_info[1])')"
    say "Creating $1 with $("$2" --version)"
    "$2" -m venv --clear "$1"
}

has_venv() { [ -x "$1/bin/python" ] && [ -x "$1/bin/pip" ]; }

# pip_install FOLDER LABEL PIP_ARGUMENT...: skipped until the arguments or the requirements change.
pip_install() {
    local folder=$1 label=$2 key
    shift 2
    key=$({ echo "$PWD $*"; cat pyproject.toml requirements-dev.txt; } | cksum)
    once "$folder/.installed-$label" "$key" run_pip "$folder" "$@"
}

run_pip() {
    say "Installing into $1: ${*:2}"
    "$1/bin/python" -m pip install --quiet --disable-pip-version-check "${@:2}"
}

ensure_venv() {
    local python
    has_venv .venv && return
    python=$(find_python 11) || fail "bullwork needs Python 3.11 or newer, and none is on PATH."
    make_venv .venv "$python"
}
