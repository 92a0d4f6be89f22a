/* What the stand-in CUDA and HIP libraries share: they count calls and pass them on to Python. */
#include <stdint.h>
#include <string.h>

typedef struct {
  uint64_t function, stream;
  unsigned grid[3], threads, shared_bytes;
  void **parameters;
  unsigned dependent;
} Launch;

/* Set from Python. With no `stand_in_on_launch`, a launch is only counted. */
uint64_t (*stand_in_on_load)(const void *image);
uint64_t (*stand_in_on_function)(uint64_t module, const char *name);
int (*stand_in_on_launch)(const Launch *launch);
uint64_t stand_in_launch_count;
int stand_in_cores, stand_in_shared_bytes;
char stand_in_arch[32];

static __thread int current_device;
void stand_in_set_device(int device) { current_device = device; }

enum { kInvalidImage = 200, kNotFound = 500 };
static const char *const kErrorText = "the stand-in driver refused the call";

static int load(void *module, const void *image) {
  return (*(uint64_t *)module = stand_in_on_load(image)) ? 0 : kInvalidImage;
}

static int find_function(void *function, void *module, const char *name) {
  return (*(uint64_t *)function = stand_in_on_function((uint64_t)module, name)) ? 0 : kNotFound;
}

static int launch(Launch call) {
  __atomic_add_fetch(&stand_in_launch_count, 1, __ATOMIC_RELAXED);
  return stand_in_on_launch ? stand_in_on_launch(&call) : 0;
}
