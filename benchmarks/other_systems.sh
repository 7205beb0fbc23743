#!/usr/bin/env bash
# Runs this_system.py on Windows under Wine, and on 64-bit ARM Linux under QEMU.
#
#     benchmarks/other_systems.sh FOLDER [windows] [arm]
#
# It needs Debian on x86-64, and micromamba. Debian's packages are installed if they are missing,
# which needs root. All else goes into FOLDER.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
mkdir -p "${1:?Name a folder to work in.}"
work=$(realpath "$1")
shift
[ $# -gt 0 ] || set -- windows arm
export MAMBA_ROOT_PREFIX=$work/mamba UV_CACHE_DIR=$work/uv XDG_CACHE_HOME=$work/cache
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
host=$work/host/bin
check=$root/benchmarks/this_system.py

from_debian() {
    dpkg -s "$@" &> /dev/null && return
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends "$@" > /dev/null
}

from_conda() {  # folder, platform, packages
    micromamba create -q -y -p "$1" --platform "$2" --override-channels -c conda-forge \
        python=3.11 "${@:3}"
}

# The kernels are built here for the other system, as its emulated compiler would take far longer.
install_trimtab() {  # site-packages, the platform's name for uv, and for trimtab
    "$host/uv" pip install -q --python "$host/python" --python-platform "$2" --target "$1" \
        --only-binary :all: -r "$root/pyproject.toml" --extra report --extra export --extra plants
    cp -r "$root/src/trimtab" "$1"
    "$host/python" -c '
import runpy, sys
building = runpy.run_path(sys.argv[1])
building["build"](building["PLATFORMS"][sys.argv[2]], building["BUILT"])
' "$1/trimtab/nets/kernels/building.py" "$3"
}

exported_c() {  # compiler, emulator
    "$1" -O2 -static -DPOLICY_CHECK_MAIN runs/policy.c runs/policy_check.c -lm -o check.exe
    "$2" ./check.exe
    echo "ok: the exported C matched its test vectors"
}

windows() {
    from_debian wine wine64 gcc-mingw-w64-x86-64-win32
    from_conda "$PWD/python" win-64
    install_trimtab python/Lib/site-packages windows win-amd64
    # With Wine's own C and C++ libraries, NumPy lacks functions and JAX crashes.
    export WINEDLLOVERRIDES="ucrtbase,msvcp140,msvcp140_1,msvcp140_2,vcruntime140,vcruntime140_1=n"
    WINEDLLOVERRIDES+=",b;mscoree,mshtml,winedbg.exe="
    export WINEPREFIX=$PWD/wine WINEDEBUG=-all WINEPATH=Z:$PWD/python/Library/bin
    trap 'wineserver -k || true' EXIT
    wine winecfg -v win10 &> wine.log
    # Packages that are written in Rust need this function, which Wine 8 lacks.
    x86_64-w64-mingw32-gcc -shared -o wine/drive_c/windows/system32/bcryptprimitives.dll -xc - <<< '
        char SystemFunction036(void *, unsigned);
        int ProcessPrng(void *to, unsigned long long size) { return SystemFunction036(to, size); }'
    # Python under Wine cannot start with its output in a file, so it gets a pipe.
    wine python/python.exe "$check" check runs --peer ../peer < /dev/null 2>&1 | cat
    exported_c x86_64-w64-mingw32-gcc wine
}

arm() {
    from_debian qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
    from_conda "$PWD/python" linux-aarch64
    install_trimtab python/lib/python3.11/site-packages aarch64-manylinux_2_36 linux-aarch64
    # ONNX Runtime crashes on this machine's /proc/cpuinfo. QEMU looks below its -L folder first.
    mkdir -p python/bin/root/proc
    ln -s /usr/aarch64-linux-gnu/lib python/bin/root
    printf 'processor : %s\nFeatures : fp asimd\nCPU implementer : 0x41\nCPU architecture: 8
CPU variant : 0x4\nCPU part : 0xd0c\nCPU revision : 1\n\n' $(seq 0 $(($(nproc --all) - 1))) \
        > python/bin/root/proc/cpuinfo
    # Python takes this script for itself, so that its children are emulated too.
    cat > python/bin/emulated <<'END'
#!/bin/sh
exec qemu-aarch64 -cpu neoverse-n1 -L "${0%/*}/root" -0 "$0" "${0%/*}/python3.11" "$@"
END
    chmod +x python/bin/emulated
    "$PWD/python/bin/emulated" "$check" check runs --peer ../peer --brief
    exported_c aarch64-linux-gnu-gcc qemu-aarch64
}

trap 'echo "FAILED to set up"' ERR
from_conda "$work/host" linux-64 uv
"$host/uv" pip install -q --python "$host/python" "$root" ziglang
"$host/python" "$check" train "$work/peer"
trap - ERR

# Not `if (...)`, inside which Bash would go on after an error.
set +e
status=0
for system; do
    (
        set -e
        mkdir "$work/$system"
        cd "$work/$system"
        "$system"
        "$host/python" "$check" compare runs/auto
    )
    if [ $? = 0 ]; then echo "PASSED: $system"; else echo "FAILED: $system" && status=1; fi
done
exit $status
