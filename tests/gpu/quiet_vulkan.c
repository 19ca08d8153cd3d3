// Wraps the Vulkan loader. IREE's threads wait for any of several semaphores, and lavapipe spins to do that.
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { WAIT_FLAGS = 4, WAIT_ANY = 1, TIMEOUT = 2 };  // a word of VkSemaphoreWaitInfo, its bit, and a VkResult
typedef void *Lookup(void *, const char *);
static Lookup *device_lookup;
static int (*real_wait)(void *, const uint32_t *, uint64_t);
static pthread_mutex_t polling = PTHREAD_MUTEX_INITIALIZER;
static _Atomic pid_t polled_in;

// IREE's threads go on after `exit`, and must not enter the validation layer once that has freed its data.
static void stop_polling(void) {
  if (getpid() != polled_in) return;
  pthread_mutex_lock(&polling);
  polled_in = 0;
}

static int wait_asleep(void *device, const uint32_t *info, uint64_t nanoseconds) {
  if (!(info[WAIT_FLAGS] & WAIT_ANY)) return real_wait(device, info, nanoseconds);
  for (uint64_t slept = 0;;) {  // in microseconds
    pthread_mutex_lock(&polling);
    int result = real_wait(device, info, 0);
    polled_in = getpid();
    if (!slept || result != TIMEOUT) atexit(stop_polling);  // again, to run before what the layer added since
    pthread_mutex_unlock(&polling);
    if (result != TIMEOUT || slept >= nanoseconds / 1000) return result;
    unsigned nap = slept < 16000 ? 20 + slept / 8 : 2000;
    usleep(nap);
    slept += nap;
  }
}

static void *lookup(void *device, const char *name) {
  void *found = device_lookup(device, name);
  if (found && !strcmp(name, "vkWaitSemaphores")) return real_wait = found, wait_asleep;
  return found;
}

void *vkGetInstanceProcAddr(void *instance, const char *name) {
  Lookup *real = dlsym(dlopen(REAL_LOADER, RTLD_NOW), "vkGetInstanceProcAddr");
  void *found = real(instance, name);
  if (found && !strcmp(name, "vkGetDeviceProcAddr")) return device_lookup = found, lookup;
  return found;
}
