// Kernels in the styles that tvm-ffi's guides teach. Each checks itself, so `main` needs no host.
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/reflection/enum_def.h>
#include <tvm/ffi/tvm_ffi.h>

#include <string>

namespace ffi = tvm::ffi;
namespace refl = ffi::reflection;

class AnimalObj : public ffi::Object {
 public:
  int64_t legs = 0;
  explicit AnimalObj(int64_t legs) : legs(legs) {}
  int64_t Paws(int64_t animals) const { return legs * animals; }
  static constexpr bool _type_mutable = true;
  TVM_FFI_DECLARE_OBJECT_INFO("styles.Animal", AnimalObj, ffi::Object);
};

class CatObj : public AnimalObj {
 public:
  CatObj() : AnimalObj(4) {}
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("styles.Cat", CatObj, AnimalObj);
};

class MoodObj : public ffi::EnumObj {
 public:
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("styles.Mood", MoodObj, ffi::EnumObj);
};

TVM_FFI_STATIC_INIT_BLOCK() {
  refl::ObjectDef<AnimalObj>()
      .def(refl::init<int64_t>())
      .def_rw("legs", &AnimalObj::legs, "how many", refl::DefaultValue(2))
      .def("paws", &AnimalObj::Paws);
  refl::ObjectDef<CatObj>();
  refl::ObjectDef<MoodObj>(refl::init(false));
  refl::EnumDef<MoodObj>("calm");
  refl::GlobalDef()
      .def("styles.scale", [](double x, ffi::Optional<double> by) { return x * by.value_or(2); })
      .def_packed("styles.count", [](ffi::PackedArgs args, ffi::Any* out) { *out = args.size(); });
}

template <typename... Args>
ffi::Any Global(const char* name, Args&&... args) {
  return ffi::Function::GetGlobalRequired(name)(std::forward<Args>(args)...);
}

// Passing a value through the runtime's `copy` makes the runtime own and return it.
ffi::Any Echo(ffi::AnyView value) { return Global("vm.builtin.copy", value); }

void CheckClasses() {
  ffi::Any cat = Echo(ffi::ObjectRef(ffi::make_object<CatObj>()));
  TVM_FFI_ICHECK(cat.as<AnimalObj>() && !cat.as<MoodObj>() && cat.GetTypeKey() == "styles.Cat");
  TVM_FFI_ICHECK_EQ(refl::FieldGetter("styles.Animal", "legs")(cat.cast<ffi::ObjectRef>()).cast<int>(), 4);
  TVM_FFI_ICHECK_EQ(refl::GetMethod("styles.Animal", "paws")(cat, 3).cast<int>(), 12);
}

void CheckFunctions() {
  TVM_FFI_ICHECK_EQ(Global("styles.scale", 4, nullptr).cast<double>(), 8);
  TVM_FFI_ICHECK_EQ(Global("styles.count", 1, "two").cast<int>(), 2);
  TVM_FFI_ICHECK(!ffi::Function::GetGlobal("styles.absent") && !ffi::Function::ListGlobalNames().empty());
  auto thrower = ffi::Function::FromTyped([] { TVM_FFI_THROW(IndexError) << "bad 7"; });
  std::string caught;
  try {
    Global("vm.builtin.invoke_closure", nullptr, thrower);
  } catch (const ffi::Error& error) {
    caught = error.kind() + " " + error.message();
  }
  TVM_FFI_ICHECK_EQ(caught, "IndexError bad 7");
}

// Containers that the runtime built must behave as C++'s own, at every size.
void CheckContainers() {
  for (int size : {0, 3, 4, 5, 40, 3000}) {
    auto key = [](int i) { return i % 3 ? ffi::Any(std::string(i % 19, 'k') + std::to_string(i)) : ffi::Any(i); };
    std::vector<ffi::Any> flat;
    for (int i = 0; i < size; i++) flat.insert(flat.end(), {key(i), i});
    std::vector<ffi::AnyView> views(flat.begin(), flat.end());
    ffi::Any built;
    ffi::Function::GetGlobalRequired("ffi.Map").CallPacked(views.data(), views.size(), &built);
    auto map = std::move(built).cast<ffi::Map<ffi::Any, int>>();
    for (int i = 0; i < size; i++) TVM_FFI_ICHECK_EQ(map.at(key(i)), i);
    for (int i = size; i < 2 * size + 1; i++) map.Set(key(i), i);
    map.erase(key(0));
    TVM_FFI_ICHECK_EQ(Global("ffi.MapSize", map).cast<int>(), 2 * size);
    TVM_FFI_ICHECK(size == 0 || Global("ffi.MapGetItem", map, key(2 * size)).cast<int>() == 2 * size);
  }
  auto array = Global("ffi.Array", "a rather long string", "b").cast<ffi::Array<ffi::String>>();
  array.pop_back();
  array.push_back("c");
  array.push_back("d");
  TVM_FFI_ICHECK(array.size() == 3 && array[0] == "a rather long string");
  auto pair = Echo(ffi::Tuple<int, ffi::Variant<int, ffi::String>>(1, ffi::String("x")));
  TVM_FFI_ICHECK_EQ(Global("ffi.ArraySize", pair).cast<int>(), 2);
}

struct Malloc {
  void AllocData(DLTensor* tensor) { tensor->data = malloc(ffi::GetDataSize(*tensor)); }
  void FreeData(DLTensor* tensor) { free(tensor->data); }
};

// Returns x + 1 in a new tensor, its odd elements as a view, a tensor of its own, and a list.
ffi::Array<ffi::Any> Main(ffi::TensorView x) {
  CheckClasses();
  CheckFunctions();
  CheckContainers();
  TVM_FFI_ICHECK(!TVMFFIEnvGetStream(x.device().device_type, x.device().device_id));
  TVM_FFI_CHECK(x.dtype() == ffi::StringToDLDataType("float32"), TypeError) << "got " << x.dtype();
  auto y = ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, x.shape(), x.dtype(), x.device());
  auto own = ffi::Tensor::FromNDAlloc(Malloc(), ffi::Shape({1}), x.dtype(), x.device());
  const auto* in = static_cast<const float*>(x.data_ptr());
  for (int64_t i = 0; i < x.size(0); i++) static_cast<float*>(y.data_ptr())[i] = in[i * x.stride(0)] + 1;
  *static_cast<float*>(own.data_ptr()) = 7;
  return {y, y.as_strided(ffi::Shape({x.size(0) / 2}), ffi::Shape({2}), 1), own, ffi::List<int>({8, 9})};
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(styles, Main);
