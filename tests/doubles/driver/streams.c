/* Work runs as late as the interface allows: only when, and as far as, something waits for it.
 * Addresses are checked again at that point, which catches a release that came too early.
 * Destroyed objects are kept and marked, so that a later use is recognised.
 */
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "core.h"

/* Polling has to succeed in the end, but not at once. */
enum { POLLS_BEFORE_PROGRESS = 3 };
enum { STREAM_TAG = 0x5354524d, EVENT_TAG = 0x45564e54 };

typedef struct Work Work;

typedef struct {
  int tag, device;
  Work *first, *last;
  size_t enqueued, finished;
} Stream;

typedef struct {
  int tag, device, polls;
  Stream *stream;
  size_t position;
  double milliseconds;
} Event;

struct Work {
  enum { COPY, FILL, KERNEL, RECORD, WAIT } kind;
  Work *next;
  void *to;
  const void *from;
  int to_device, from_device, value;
  size_t bytes;
  Event *event;
  const Function *function;
  Launch launch;
  uint64_t parameters[MAX_PARAMETERS];
};

static Stream null_streams[DEVICES] = {{.tag = STREAM_TAG}, {.tag = STREAM_TAG, .device = 1}};
static Launch last_launch;
static int next_kernel_fault;

static Stream *checked_stream(void *handle) {
  Stream *stream = handle ? handle : &null_streams[current_device()];
  REQUIRE(stream->tag == STREAM_TAG, "%p is not a live stream", handle);
  REQUIRE(stream->device == current_device(), "the stream is device %d's, but %d is current",
          stream->device, current_device());
  return stream;
}

static Event *checked_event(void *handle) {
  Event *event = handle;
  REQUIRE(event && event->tag == EVENT_TAG, "%p is not a live event", handle);
  REQUIRE(event->device == current_device(), "the event is another device's");
  return event;
}

static Event *recorded_event(void *handle) {
  REQUIRE(checked_event(handle)->stream, "the event was never recorded");
  return handle;
}

static bool has_fired(const Event *event) { return event->stream->finished >= event->position; }

static void run_kernel(Work *work, int device) {
  const HostKernel *kernel = checked_function(work->function, device)->kernel;
  if ((faults[device] = next_kernel_fault)) {
    next_kernel_fault = 0;
    return;
  }
  for (unsigned i = 0; i < kernel->parameter_count; i++)
    if (kernel->parameters[i].is_pointer && work->parameters[i])
      work->parameters[i] = (uintptr_t)backing((void *)(uintptr_t)work->parameters[i], 0, device);
  kernel->run(work->launch.grid, work->launch.block, work->launch.shared_memory, work->parameters);
}

static int run_until(Stream *stream, size_t position) {
  while (stream->finished < position && !faults[stream->device]) {
    Work *work = stream->first;
    struct timespec now;
    switch (work->kind) {
      case COPY:
        memcpy(backing(work->to, work->bytes, work->to_device),
               backing(work->from, work->bytes, work->from_device), work->bytes);
        break;
      case FILL: memset(backing(work->to, work->bytes, stream->device), work->value, work->bytes); break;
      case KERNEL: run_kernel(work, stream->device); break;
      case WAIT: run_until(work->event->stream, work->event->position); break;
      case RECORD:
        clock_gettime(CLOCK_MONOTONIC, &now);
        work->event->milliseconds = (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
        break;
    }
    stream->first = work->next;
    stream->finished++;
    free(work);
  }
  return faults[stream->device];
}

static int enqueue(void *handle, Work work) {
  Stream *stream = checked_stream(handle);
  Work *new = malloc(sizeof work);
  *new = work;
  *(stream->first ? &stream->last->next : &stream->first) = new;
  stream->last = new;
  stream->enqueued++;
  return 0;
}

static int new_stream(void **handle, int device) {
  Stream *stream = malloc(sizeof *stream);
  *stream = (Stream){.tag = STREAM_TAG, .device = device};
  live[STREAMS]++;
  return SET(handle, stream);
}

int create_stream(void **handle, unsigned flags, unsigned non_blocking) {
  REQUIRE(flags == non_blocking, "only streams that ignore the null stream are modelled");
  return new_stream(handle, current_device());
}

int destroy_stream(void *handle) {
  REQUIRE(handle, "the null stream cannot be destroyed");
  live[STREAMS]--;
  return SET(&checked_stream(handle)->tag, 0);
}

int synchronize_stream(void *handle) {
  Stream *stream = checked_stream(handle);
  return run_until(stream, stream->enqueued);
}

int enqueue_copy(void *stream, void *to, int to_device, const void *from, int from_device,
                 size_t bytes) {
  uintptr_t target = (uintptr_t)backing(to, bytes, to_device);
  uintptr_t source = (uintptr_t)backing(from, bytes, from_device);
  REQUIRE(target + bytes <= source || source + bytes <= target, "the ranges overlap");
  return enqueue(stream, (Work){COPY, .to = to, .from = from, to_device, from_device, .bytes = bytes});
}

int enqueue_fill(void *stream, void *to, int value, size_t bytes) {
  backing(to, bytes, current_device());
  return enqueue(stream, (Work){FILL, .to = to, .value = value, .bytes = bytes});
}

int enqueue_launch(const Function *function, const Launch *launch, void **parameters) {
  const HostKernel *kernel = checked_function(function, current_device())->kernel;
  const unsigned *grid = launch->grid, *block = launch->block;
  size_t threads = (size_t)block[0] * block[1] * block[2];
  REQUIRE(threads && grid[0] && grid[1] && grid[2], "an extent is zero");
  REQUIRE(threads <= kernel->max_threads, "%zu threads exceed the launch bounds", threads);
  if (launch->shared_memory > (unsigned)function->max_shared_memory)
    return STATUS(INVALID_VALUE, InvalidValue);

  Work work = {KERNEL, .function = function, .launch = *launch};
  for (unsigned i = 0; i < kernel->parameter_count; i++)
    memcpy(&work.parameters[i], parameters[i], kernel->parameters[i].size);
  last_launch = *launch;
  return enqueue(launch->stream, work);
}

int enqueue_wait(void *stream, void *event, unsigned flags) {
  REQUIRE(flags == 0, "the flags are %u", flags);
  return enqueue(stream, (Work){WAIT, .event = recorded_event(event)});
}

int create_event(void **handle, unsigned flags) {
  REQUIRE(flags == 0, "only default events are modelled");
  Event *event = malloc(sizeof *event);
  *event = (Event){.tag = EVENT_TAG, .device = current_device()};
  live[EVENTS]++;
  return SET(handle, event);
}

int destroy_event(void *handle) {
  live[EVENTS]--;
  return SET(&checked_event(handle)->tag, 0);
}

int record_event(void *handle, void *stream) {
  Event *event = checked_event(handle);
  REQUIRE(!event->stream, "recording an event twice is not modelled");
  event->stream = checked_stream(stream);
  event->position = event->stream->enqueued + 1;
  return enqueue(stream, (Work){RECORD, .event = event});
}

int synchronize_event(void *handle) {
  Event *event = recorded_event(handle);
  return run_until(event->stream, event->position);
}

int query_event(void *handle) {
  Event *event = recorded_event(handle);
  if (has_fired(event) || ++event->polls > POLLS_BEFORE_PROGRESS) return synchronize_event(event);
  return STATUS(NOT_READY, NotReady);
}

int elapsed_time(float *milliseconds, void *start, void *end) {
  Event *from = recorded_event(start), *to = recorded_event(end);
  if (!has_fired(from) || !has_fired(to)) return STATUS(NOT_READY, NotReady);
  return SET(milliseconds, (float)(to->milliseconds - from->milliseconds));
}

int double_create_stream(void **stream, int device) CALL(new_stream(stream, device))

int double_last_launch(Launch *launch) CALL(SET(launch, last_launch))

/* Makes the next kernel that runs fault with `fault`. */
int double_fault_next_kernel(int fault) CALL(SET(&next_kernel_fault, fault))
