// Reads and changes lists and dictionaries with tvm-ffi's own inline code.
#include <tvm/ffi/big_int.h>
#include <tvm/ffi/container/dict.h>
#include <tvm/ffi/container/list.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/reflection/registry.h>

using namespace tvm::ffi;
using AnyDict = Dict<Any, Any>;

#define EXPORT(name, ...)               \
  static auto name##_body = __VA_ARGS__; \
  TVM_FFI_DLL_EXPORT_TYPED_FUNC(name, name##_body)

EXPORT(new_list, [] { return List<Any>(); });
EXPORT(list_insert, [](List<Any> list, int64_t at, Any item) { list.insert(list.begin() + at, item); });
EXPORT(list_erase, [](List<Any> list, int64_t at) { list.erase(list.begin() + at); });
EXPORT(list_get, [](List<Any> list, int64_t at) -> Any { return list[at]; });

EXPORT(new_dict, [] { return AnyDict(); });
EXPORT(dict_set, [](AnyDict dict, Any key, Any value) { dict.Set(key, value); });
EXPORT(dict_erase, [](AnyDict dict, Any key) { dict.erase(key); });
EXPORT(dict_get, [](AnyDict dict, Any key) -> Any { return dict.at(key); });

EXPORT(grow_map, [](Function make) {
  auto map = make().cast<Map<int64_t, int64_t>>();
  for (int64_t key = 0; key < 100; ++key) map.Set(key, key);
  return map;
});

EXPORT(big, [](int64_t number) { return BigInt(number) * BigInt(1e30); });
EXPORT(map_set, [](Map<Any, Any> map, Any key, Any value) { return map.Set(key, value), map; });
EXPORT(map_get, [](Map<Any, Any> map, Any key) -> Any { return map.at(key); });

class HashedObj : public Object {
 public:
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("containers.Hashed", HashedObj, Object);
};
TVM_FFI_STATIC_INIT_BLOCK() {
  reflection::TypeAttrDef<HashedObj>().def("__any_hash__", [](Any) { return 7; });
}
EXPORT(hashed, [] { return ObjectRef(make_object<HashedObj>()); });

static List<List<int64_t>> Rows(int64_t count) {
  List<List<int64_t>> rows;
  for (int64_t row = 0; row < count; ++row) rows.push_back({row, row * row});
  return rows;
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(rows, Rows);

static int64_t Total(Dict<String, List<int64_t>> groups) {
  int64_t total = 0;
  for (const auto& [name, group] : groups)
    for (int64_t number : group) total += number;
  return total;
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(total, Total);
