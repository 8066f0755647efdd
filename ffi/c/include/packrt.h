/* packrt's own interface. cbindgen writes this file from ffi/c/src; docs/c.md explains it. */

#ifndef PACKRT_H_
#define PACKRT_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

// After a failure, `packrt_last_error` says why.
typedef enum {
  // It worked.
  PACKRT_STATUS_OK = 0,
  // Any failure that has no status of its own.
  PACKRT_STATUS_FAILED = 1,
  // The request is at fault: its names, types, shapes or values.
  PACKRT_STATUS_BAD_INPUT = 2,
  // The timeout passed.
  PACKRT_STATUS_TIMEOUT = 3,
  // The model's limit, or the device's memory, was reached.
  PACKRT_STATUS_OUT_OF_MEMORY = 4,
} PackrtStatus;

// A language model with its tokenizer. Threads may share one, and their replies then advance together.
typedef struct PackrtLanguageModel PackrtLanguageModel;

// A model that is ready to run. Threads may share one.
typedef struct PackrtModel PackrtModel;

// How to load a model. A field that is zero, or NULL in place of them all, gives the default.
typedef struct {
  // Such as "cpu" or "cuda:1". By default, the kind that it was compiled for.
  const char *device;
  // The path of weights that are not in the library.
  const char *weights;
  // How many threads it has to itself, the caller included.
  size_t threads;
  // The most bytes that its running calls may hold together.
  size_t memory_limit;
  // Leave these zero.
  size_t reserved[8];
} PackrtOptions;

// One axis of an input or an output. In a call, axes of one name have one size.
typedef struct {
  // NULL if it has none.
  const char *name;
  // The least size.
  int64_t min;
  // The greatest size, which is `min` if the size is fixed, and -1 if there is no limit.
  int64_t max;
} PackrtAxis;

// An input or an output.
typedef struct {
  // The name by which `packrt_run` knows it.
  const char *name;
  // Its `bits` are 0 if the library does not record it.
  DLDataType dtype;
  // How many `axes` there are, or -1 if the library does not record them.
  int32_t ndim;
  // Its axes in order.
  const PackrtAxis *axes;
} PackrtPort;

// One of a model's functions.
typedef struct {
  // Such as "main".
  const char *name;
  // Its inputs in order.
  const PackrtPort *inputs;
  // How many there are.
  size_t input_count;
  // Its outputs in order. If the library records none, they are called "0", "1" and so on.
  const PackrtPort *outputs;
  // How many it records.
  size_t output_count;
} PackrtSignature;

// An input, which is only read, and only during the call.
typedef struct {
  // Its name in the signature.
  const char *name;
  // It is not copied if it is contiguous, aligned to 64 bytes and on the model's device.
  const DLTensor *tensor;
} PackrtInput;

// An output that the caller wants.
typedef struct {
  // Its name in the signature.
  const char *name;
  // Your own tensor for it to be written to, or NULL.
  const DLTensor *into;
  // Without `into`, a call that works puts a new tensor here. Free it with its `deleter`.
  DLManagedTensorVersioned *result;
} PackrtOutput;

// One turn of a conversation.
typedef struct {
  // "system", "user" or "assistant". One message with NULL here is a plain text to continue.
  const char *role;
  // In UTF-8.
  const char *content;
} PackrtMessage;

// Gets each piece of a reply, in whole UTF-8 characters. It returns 0 to go on, and else ends the reply.
typedef int (*PackrtListener)(const char *piece, void *context);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Loads the library at `path`, which is UTF-8.
//
// # Safety
// A library is native code, so load only one that you trust.
PackrtStatus packrt_load(const char *path, const PackrtOptions *options, PackrtModel **model);

// Like `packrt_load`, from the content of a library's file, which need not outlast the call.
//
// # Safety
// As for `packrt_load`.
PackrtStatus packrt_load_bytes(const void *bytes,
                               size_t size,
                               const PackrtOptions *options,
                               PackrtModel **model);

// Frees a model that no call is using, or does nothing for NULL. Its results stay valid.
void packrt_free(PackrtModel *model);

// The model's functions in the order of their names, or NULL past the last. It lasts as the model does.
const PackrtSignature *packrt_signature(const PackrtModel *model,
                                        size_t index);

// Calls a function, such as "main", and returns when its outputs are ready. A `timeout` of 0 is none.
//
// # Safety
// Each tensor follows DLPack, and any work on a GPU that writes it has ended.
PackrtStatus packrt_run(const PackrtModel *model,
                        const char *function,
                        const PackrtInput *inputs,
                        size_t input_count,
                        PackrtOutput *outputs,
                        size_t output_count,
                        double timeout_seconds);

// This thread's latest failure. The text lasts until its next one.
const char *packrt_last_error(void);

// Opens a language model's folder. Of the options, it takes `device` and `threads`.
//
// # Safety
// The folder's library is native code, so open only one that you trust.
PackrtStatus packrt_language_load(const char *folder,
                                  const PackrtOptions *options,
                                  PackrtLanguageModel **model);

// Frees a language model that no call is using, or does nothing for NULL.
void packrt_language_free(PackrtLanguageModel *model);

// Replies to a conversation. `settings` is NULL, or JSON such as `{"max_tokens": 50, "temperature": 0}`.
//
// # Safety
// The listener may be called with `context`, on this thread.
PackrtStatus packrt_generate(const PackrtLanguageModel *model,
                             const PackrtMessage *messages,
                             size_t message_count,
                             const char *settings,
                             PackrtListener listener,
                             void *context,
                             double timeout_seconds);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PACKRT_H_ */
