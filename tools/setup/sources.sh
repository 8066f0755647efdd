# shellcheck shell=bash
# Where tools come from: conda-forge, PyPI, crates.io and Debian. lib.sh sources this.

# _cached NAME INPUTS INSTALLER [ARG...]
# Runs `INSTALLER PREFIX ARG...` unless the prefix's stamp says that it already ran with INPUTS.
_cached() {
    local name=$1 prefix=$PACKRT_TOOLS/$1 digest
    digest=$(sha256sum <<<"$2")
    mkdir -p "$PACKRT_TOOLS" || return
    (
        flock 9 || exit
        [[ -f $prefix/.stamp && $(<"$prefix/.stamp") == "$digest" ]] && exit
        echo "Installing $name in $PACKRT_TOOLS"
        rm -f "$prefix/.stamp"
        "$3" "$prefix" "${@:4}" && echo "$digest" >"$prefix/.stamp"
    ) >&2 9>"$PACKRT_TOOLS/.$name.lock" || return
    echo "$prefix"
}

# need_conda NAME [--no-deps] SPEC...   Packages of conda-forge.
need_conda() {
    _cached "$1" "${*:2}" _install_conda "${@:2}"
}

_install_conda() {
    local rattler
    rattler=$(_cached rattler 0.30.0 _install_with_pip python3 py-rattler==0.30.0) || return
    rm -rf "$1"
    PYTHONPATH=$rattler flock "$PACKRT_TOOLS/.conda.lock" \
        python3 "$PACKRT_SETUP/conda.py" "$1" "$PACKRT_TOOLS/conda-cache" "${@:2}"
}

# _install_with_pip FOLDER PYTHON REQUIREMENT...
_install_with_pip() {
    PIP_ROOT_USER_ACTION=ignore "$2" -m pip install --quiet --disable-pip-version-check --upgrade --target "$1" "${@:3}"
}

# need_debs NAME PACKAGE...   For the few tools that only Debian has. They are unpacked, not installed.
need_debs() {
    _cached "$1" "${*:2}" _unpack_debs "${@:2}"
}

_unpack_debs() {
    local state=$PACKRT_TOOLS/apt apt package
    if ! command -v apt-get >/dev/null; then
        echo "neither conda-forge nor PyPI has ${*:2}, so this needs Debian's apt-get"
        return 1
    fi
    apt=(flock "$state/lock" apt-get -qq -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)"
        -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state" -o "Dir::Cache::Archives=$1/debs")
    rm -rf "$1" && mkdir -p "$state/lists/partial" "$1/debs/partial" || return
    "${apt[@]}" update && "${apt[@]}" install --download-only --reinstall --no-install-recommends "${@:2}" || return
    for package in "$1"/debs/*.deb; do
        dpkg-deb --extract "$package" "$1" || return
    done
    rm -rf "$1/debs"
}

# need_python [VERSION]   The tests' own interpreter, whichever the machine has.
# shellcheck disable=SC2120
need_python() {
    # The drivers that it loads need conda-forge's C++ library.
    need_conda "python-${1:-3.11}" "python=${1:-3.11}" libstdcxx
}

# need_venv NAME REQUIREMENTS_FILE
need_venv() {
    local requirements
    requirements=$(cat "$2") || return
    _cached "$1" "conda-forge $requirements" _install_venv "$2"
}

_install_venv() {
    local python
    python=$(need_python) && "$python/bin/python" -m venv --clear "$1" || return
    "$1/bin/pip" install --quiet --disable-pip-version-check -r "$2"
}

# need_crate NAME VERSION   Builds a program from crates.io.
need_crate() {
    _cached "$1" "$2" _install_crate "$@"
}

_install_crate() {
    nice -n 19 cargo install --quiet --locked --debug --jobs 1 --root "$1" --version "$3" "$2"
}

# _offer PREFIX FOLDER NAME   Links one file into PREFIX/offered, as its neighbours would shadow the system's.
_offer() {
    mkdir -p "$1/offered" && { [[ -L $1/offered/$3 ]] || ln -sf "../$2/$3" "$1/offered"; }
}

# _use_library PREFIX NAME
_use_library() {
    _offer "$1" lib "$2" || return
    export LD_LIBRARY_PATH=$1/offered${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}

# use_program NAME SPEC...   Puts one program of conda-forge on PATH, and none of its dependencies.
use_program() {
    local prefix
    prefix=$(need_conda "$@") && _offer "$prefix" bin "$1" || return
    PATH=$prefix/offered:$PATH
}
