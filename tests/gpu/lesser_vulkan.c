// Wraps the Vulkan loader, and hides what the GPUs of phones lack.
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

// Words into VkPhysicalDeviceFeatures2 and VkPhysicalDeviceProperties2.
enum { SHADER_FLOAT64 = 43, SHADER_INT64 = 44, MAX_STORAGE_BUFFER_RANGE = 85 };
static void (*get_features)(void *, uint32_t *), (*get_properties)(void *, uint32_t *);

static void features(void *device, uint32_t *out) {
  get_features(device, out);
  out[SHADER_FLOAT64] = out[SHADER_INT64] = 0;
}

static void properties(void *device, uint32_t *out) {
  get_properties(device, out);
  out[MAX_STORAGE_BUFFER_RANGE] = 64 << 10;
}

void *vkGetInstanceProcAddr(void *instance, const char *name) {
  void *(*real)(void *, const char *) = dlsym(dlopen(REAL_LOADER, RTLD_NOW), "vkGetInstanceProcAddr");
  void *found = real(instance, name);
  if (found && !strcmp(name, "vkGetPhysicalDeviceFeatures2")) return get_features = found, features;
  if (found && !strcmp(name, "vkGetPhysicalDeviceProperties2")) return get_properties = found, properties;
  return found;
}
