# The one wheel for every Python from 3.11 on, which calls functions in another way.
. tests/python_packages.sh
install_wheel "$SCRATCH/abi3" --features abi3

cd "$SCRATCH"
PYTHONPATH=$SCRATCH/abi3 "$python" -m pytest -q --basetemp "$SCRATCH/tests" \
    "$ROOT"/ffi/python/tests/test_{calls,callbacks,exchange,lifetimes}.py
size=$(stat -c %s abi3-wheel/packrt-*-abi3-*.whl)
echo "the wheel has $size bytes, and must have under 7000000"
((size < 7000000))
