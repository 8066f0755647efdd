# Clients that this project did not write, on the installed library: TVM's classic Python, and JNA.
need_apt libjna-java >/dev/null
command -v javac >/dev/null || need_apt default-jdk-headless >/dev/null
classic=$(need_classic_tvm)
prefix=$SCRATCH/prefix tests=$ROOT/ffi/c/tests
ffi/c/install "$prefix"
cp -R tests/fixtures/classic "$SCRATCH"
tools/export/real-models "$PACKRT_TOOLS/models" classic-resnet18
cp -R "$PACKRT_TOOLS"/models/classic/. "$SCRATCH/classic"
cd "$SCRATCH"

javac -cp /usr/share/java/jna.jar -d . "$tests/JnaClient.java"
java -cp /usr/share/java/jna.jar:. -Djna.library.path="$prefix/lib" JnaClient

cc -shared -fPIC -O2 -I"$prefix/include" classic/kernels_c.c -o classic/kernels_c.so
. "$classic/env.sh"
TVM_USE_RUNTIME_LIB=1 TVM_LIBRARY_PATH=$prefix/lib python "$tests/classic_client.py" classic
