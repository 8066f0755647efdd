# Clients that this project did not write, on the installed library: TVM's classic Python, and JNA.
jna=$(need_debs jna libjna-java libjna-jni)/usr
jdk=$(need_conda jdk --no-deps openjdk=17)/lib/jvm/bin
classic=$(need_classic_tvm)
prefix=$SCRATCH/prefix tests=$ROOT/ffi/c/tests
ffi/c/install "$prefix"
cp -R tests/fixtures/classic "$SCRATCH"
tools/export/real-models "$PACKRT_TOOLS/models" classic-resnet18
cp -R "$PACKRT_TOOLS"/models/classic/. "$SCRATCH/classic"
cd "$SCRATCH"

"$jdk/javac" -cp "$jna/share/java/jna.jar" -d . "$tests/JnaClient.java"
# Debian's JNA looks for its native half in /usr, and then on the class path.
install -D "$jna"/lib/*/jni/libjnidispatch.system.so com/sun/jna/linux-x86-64/libjnidispatch.so
"$jdk/java" -cp "$jna/share/java/jna.jar:." -Djna.library.path="$prefix/lib" JnaClient

cc -shared -fPIC -O2 -I"$prefix/include" classic/kernels_c.c -o classic/kernels_c.so
. "$classic/env.sh"
TVM_USE_RUNTIME_LIB=1 TVM_LIBRARY_PATH=$prefix/lib python "$tests/classic_client.py" classic
