// A stand-in for NVIDIA's driver: memory is the host's, all is synchronous, and stand_in.py runs each launch.
// It answers only what IREE and compiled_grad ask. STAND_IN_GPUS and STAND_IN_CAPABILITY say what it offers.
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, NOT_FOUND = 500, NOT_SUPPORTED = 801 };
enum { MOST_MEMORIES = 1 << 14 };

// Kept here and not in Python: IREE frees on a thread of its own while its caller holds the GIL.
struct { void *_Atomic start; size_t bytes; } memories[MOST_MEMORIES];
struct function { const char *ptx, *name; };
int (*on_launch)(const char *ptx, const char *name, unsigned *sizes, void **parameters);
int opened = -1;  // the last GPU whose context was asked for
static _Thread_local void *context;

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
static int gpus(void) { return setting("STAND_IN_GPUS", 0); }

static int adopt(void *start, size_t bytes) {
  for (int i = 0; i < MOST_MEMORIES; i++) {
    void *none = 0;
    if (atomic_compare_exchange_strong(&memories[i].start, &none, start)) return memories[i].bytes = bytes, 0;
  }
  abort();
}
static int forget(void *start) {
  for (int i = 0; i < MOST_MEMORIES; i++)
    if (memories[i].start == start) return memories[i].bytes = 0, memories[i].start = 0, 0;
  return 0;
}
static int allocate(void **out, size_t bytes) {
  if (!context) return INVALID_CONTEXT;
  memset(*out = aligned_alloc(256, (bytes + 255) / 256 * 256), 255, bytes);
  return adopt(*out, bytes);
}
static int release(void *start) { return forget(start), free(start), 0; }

// Only Python loads this library, so that a process that a test starts needs no code of its own for it.
int PyGILState_Ensure(void);
void PyGILState_Release(int state), *PyImport_ImportModule(const char *name);
static int initialize(void) {
  if (!gpus()) return NO_DEVICE;
  int state = PyGILState_Ensure();
  if (!PyImport_ImportModule("gpu.stand_in")) abort();
  PyGILState_Release(state);
  return 0;
}

static int succeed(void) { return 0; }
static int refuse(void) { return NOT_SUPPORTED; }
static int count(int *out) { return *out = gpus(), 0; }
static int device(int *out, int number) { return *out = number, number < gpus() ? 0 : INVALID_DEVICE; }
static int primary(size_t *out, int device) { return *out = 1 + (opened = device), 0; }
static int enter(void *given) { return context = given, 0; }
static int handle(void **out) { return *out = &context, context ? 0 : INVALID_CONTEXT; }
static int version(int *out) { return *out = 13000, 0; }
static int name(char *out, int size) { return snprintf(out, size, "an interpreter of PTX"), 0; }
static int uuid(char *out) { return memset(out, 1, 16), 0; }
static int error(int code, const char **out) { return *out = "the stand-in refused", 0; }
static int attribute(int *out, int which) {
  switch (which) {
    case 1: case 2: case 3: return *out = 1024, 0;  // threads in a block
    case 4: return *out = 64, 0;
    case 5: return *out = 0x7fffffff, 0;  // blocks in a grid
    case 6: case 7: return *out = 65535, 0;
    case 8: case 97: return *out = 48 << 10, 0;  // shared memory
    case 10: return *out = 32, 0;  // a warp
    case 75: return *out = setting("STAND_IN_CAPABILITY", 80) / 10, 0;
    case 76: return *out = setting("STAND_IN_CAPABILITY", 80) % 10, 0;
    case 115: return *out = 0, 0;  // memory pools
    default: return *out = 1, 0;
  }
}
static int same(void **out, void *in) { return *out = in, 0; }
static int load(char **out, const char *ptx) { return *out = strdup(ptx), context ? 0 : INVALID_CONTEXT; }
static int unload(char *ptx) { return free(ptx), 0; }
static int find(struct function **out, const char *ptx, const char *name) {
  *(*out = malloc(sizeof **out)) = (struct function){ptx, strdup(name)};
  return strstr(ptx, name) ? 0 : NOT_FOUND;
}
static int copy(void *to, void *from, size_t bytes) { return memmove(to, from, bytes), 0; }
static int fill8(void *to, unsigned char x, size_t n) { return memset(to, x, n), 0; }
static int fill16(short *to, short x, size_t n) { while (n--) to[n] = x; return 0; }
static int fill32(int *to, int x, size_t n) { while (n--) to[n] = x; return 0; }
static int call(void *stream, void (*function)(void *), void *data) { return function(data), 0; }
static int launch(struct function *f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                  unsigned shared, void *stream, void **parameters) {
  if (!context) return INVALID_CONTEXT;
  if (gy * gz * by * bz != 1) return NOT_SUPPORTED;
  return on_launch(f->ptx, f->name, (unsigned[]){gx, bx, shared}, parameters);
}

int cuGetProcAddress(const char *symbol, void **out) {
  static const struct { const char *names; void *function; } table[] = {
      {" cuGetProcAddress ", cuGetProcAddress}, {" cuInit ", initialize}, {" cuDriverGetVersion ", version},
      {" cuDeviceGet ", device}, {" cuDeviceGetCount ", count}, {" cuDeviceGetName ", name},
      {" cuDeviceGetUuid ", uuid}, {" cuDeviceGetAttribute ", attribute},
      {" cuGetErrorName cuGetErrorString ", error}, {" cuDevicePrimaryCtxRetain ", primary},
      {" cuCtxSetCurrent ", enter}, {" cuEventCreate cuStreamCreate ", handle},
      {" cuMemAlloc cuMemAllocManaged cuMemHostAlloc ", allocate}, {" cuMemFree cuMemFreeHost ", release},
      {" cuMemHostRegister ", adopt}, {" cuMemHostUnregister ", forget}, {" cuMemHostGetDevicePointer ", same},
      {" cuModuleLoadDataEx ", load}, {" cuModuleUnload ", unload}, {" cuModuleGetFunction ", find},
      {" cuMemcpyAsync cuMemcpyHtoDAsync ", copy}, {" cuMemsetD8Async ", fill8}, {" cuMemsetD16Async ", fill16},
      {" cuMemsetD32Async ", fill32}, {" cuLaunchHostFunc ", call}, {" cuLaunchKernel ", launch}};
  char word[80];
  snprintf(word, sizeof word, " %s ", symbol);
  *out = strstr(symbol, "Graph") || strstr(symbol, "Pool") ? refuse : succeed;
  for (size_t i = 0; i < sizeof table / sizeof *table; i++)
    if (strstr(table[i].names, word)) *out = table[i].function;
  return 0;
}
