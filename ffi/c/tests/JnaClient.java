import com.sun.jna.Function;
import com.sun.jna.Memory;
import com.sun.jna.NativeLibrary;
import com.sun.jna.Pointer;
import com.sun.jna.Structure;
import com.sun.jna.ptr.IntByReference;
import com.sun.jna.ptr.LongByReference;
import com.sun.jna.ptr.PointerByReference;
import java.util.Arrays;

/** Uses libtvm_runtime through JNA, in the ways that Clojure's tvm-clj does. */
public class JnaClient {
  static final NativeLibrary TVM = NativeLibrary.getInstance("tvm_runtime");
  static final int CPU = 1, INT = 0, TENSOR = 7, TEXT = 11;

  @Structure.FieldOrder({"data", "deviceType", "deviceId", "ndim", "dtype", "shape", "strides", "byteOffset"})
  public static class DLTensor extends Structure {
    public Pointer data;
    public int deviceType = CPU, deviceId = 0, ndim = 1, dtype = 0x0001_2002;
    public Pointer shape, strides;
    public long byteOffset;
  }

  /** A value and its type code. The memory, if any, stays reachable as long as the value. */
  record Coded(long bits, int code, Object memory) {
    Pointer pointer() {
      return new Pointer(bits);
    }

    String text() {
      return pointer().getString(0);
    }
  }

  static Coded number(long number) {
    return new Coded(number, INT, null);
  }

  static Coded handle(Pointer pointer, int code) {
    return new Coded(Pointer.nativeValue(pointer), code, pointer);
  }

  static Coded text(String text) {
    Memory memory = new Memory(text.length() + 1);
    memory.setString(0, text);
    return handle(memory, TEXT);
  }

  static Memory longs(long value) {
    Memory memory = new Memory(8);
    memory.setLong(0, value);
    return memory;
  }

  static void c(String name, Object... args) {
    Function function = TVM.getFunction(name);
    if (function.invokeInt(args) != 0) {
      throw new IllegalStateException(TVM.getFunction("TVMGetLastError").invokeString(new Object[0], false));
    }
  }

  static Pointer produced(String name, Object... args) {
    PointerByReference out = new PointerByReference();
    Object[] all = Arrays.copyOf(args, args.length + 1);
    all[args.length] = out;
    c(name, all);
    return out.getValue();
  }

  static Coded call(Pointer function, Coded... args) {
    LongByReference value = new LongByReference();
    IntByReference code = new IntByReference();
    long[] values = Arrays.stream(args).mapToLong(Coded::bits).toArray();
    int[] codes = Arrays.stream(args).mapToInt(Coded::code).toArray();
    try {
      c("TVMFuncCall", function, values, codes, args.length, value, code);
    } finally {
      java.lang.ref.Reference.reachabilityFence(args);
      c("TVMFuncFree", function);
    }
    return new Coded(value.getValue(), code.getValue(), null);
  }

  static Coded global(String name, Coded... args) {
    return call(produced("TVMFuncGetGlobal", name), args);
  }

  static void expect(Object actual, Object expected) {
    if (!actual.equals(expected)) throw new AssertionError("expected " + expected + ", got " + actual);
  }

  static String typeKey(Coded object) {
    IntByReference index = new IntByReference();
    c("TVMObjectGetTypeIndex", object.pointer(), index);
    return produced("TVMObjectTypeIndex2Key", index.getValue()).getString(0);
  }

  public static void main(String[] arguments) throws java.io.IOException {
    expect(TVM.getFile().getCanonicalFile().getName(), "libpackrt_c.so");
    expect(global("runtime.GetDeviceAttr", number(CPU), number(0), number(0)).bits(), 1L);
    expect(global("runtime.GetDeviceAttr", number(16), number(0), number(0)).bits(), 0L);

    Coded cuda = global("runtime.ModuleLoadFromFile", text("classic/kernels_cuda.so"), text(""));
    Coded device = global("runtime.ModuleGetImport", cuda, number(0));
    expect(global("runtime.ModuleGetSource", device, text("")).text().contains(".entry"), true);
    expect(global("runtime.ModuleGetTypeKey", device).text(), "cuda");
    expect(typeKey(device), "runtime.Module");
    expect(typeKey(global("runtime.ShapeTuple", number(2))), "runtime.ShapeTuple");
    expect(typeKey(global("runtime.String", text("name"))), "runtime.String");

    // Every second float of the JVM's own buffer, from the second on.
    Memory buffer = new Memory(24);
    buffer.write(0, new float[] {0, 1, 2, 3, 4, 5}, 0, 6);
    DLTensor odd = new DLTensor();
    odd.data = buffer;
    odd.shape = longs(3);
    odd.strides = longs(2);
    odd.byteOffset = 4;
    odd.write();

    Pointer stream = produced("TVMStreamCreate", CPU, 0);
    Pointer sum = produced("TVMArrayAlloc", longs(3), 1, 2, 32, 1, CPU, 0);
    Pointer module = produced("TVMModLoadFromFile", "classic/kernels.so", "");
    Coded input = handle(odd.getPointer(), TENSOR);
    c("TVMSetStream", CPU, 0, stream);
    call(produced("TVMModGetFunction", module, "vector_add", 0), input, input, handle(sum, TENSOR));
    c("TVMArrayCopyFromTo", sum, odd.getPointer(), stream);
    c("TVMStreamStreamSynchronize", CPU, 0, stream, null);
    c("TVMSynchronize", CPU, 0, stream);
    c("TVMStreamFree", CPU, 0, stream);
    expect(Arrays.toString(buffer.getFloatArray(0, 6)), "[0.0, 2.0, 2.0, 6.0, 4.0, 10.0]");
    java.lang.ref.Reference.reachabilityFence(odd);

    String failure = "";
    try {
      call(produced("TVMModGetFunction", module, "vector_add", 0), number(1));
    } catch (IllegalStateException error) {
      failure = error.getMessage();
    }
    expect(failure.contains("num_args should be 3"), true);
    c("TVMArrayFree", sum);
    c("TVMModFree", module);
    System.out.println("JnaClient: ok");
  }
}
