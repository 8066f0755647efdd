# Real models as users bring them: from packages, from ONNX Runtime's tools, and from the hub.
. tests/python_packages.sh
zoo=$(need_zoo)
PATH=$prefix/bin:$PATH PYTHONPATH=$PYTHONPATH:$zoo:benches \
    "$python" -m pytest -q --basetemp "$SCRATCH/tests" tests/brought.py
