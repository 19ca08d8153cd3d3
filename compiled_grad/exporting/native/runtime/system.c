// ---- The operating system: threads, atomics and files. A function that fails leaves the reason in errno. ----

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CG_HELPER_STACK (2 << 20)

struct cg_mapping {
  const unsigned char *at;
  size_t bytes;
};

// Each is sequentially consistent. Those that change a word return what it held.
#if defined(_MSC_VER) && !defined(__clang__)
#include <intrin.h>
#define CG_THREAD_LOCAL __declspec(thread)
#define cg_atomic_load(word) (_ReadWriteBarrier(), *(volatile int64_t *)(word))
#define cg_atomic_store(word, value) ((void)_InterlockedExchange64(word, value))
#define cg_atomic_add(word, value) _InterlockedExchangeAdd64(word, value)
#define cg_atomic_and(word, value) _InterlockedAnd64(word, value)
#else
#define CG_THREAD_LOCAL __thread
#define cg_atomic_load(word) __atomic_load_n(word, __ATOMIC_SEQ_CST)
#define cg_atomic_store(word, value) __atomic_store_n(word, value, __ATOMIC_SEQ_CST)
#define cg_atomic_add(word, value) __atomic_fetch_add(word, value, __ATOMIC_SEQ_CST)
#define cg_atomic_and(word, value) __atomic_fetch_and(word, value, __ATOMIC_SEQ_CST)
#endif

static void cg_help(void *helper);

#ifdef _WIN32

#ifndef WIN32_LEAN_AND_MEAN
#define WIN32_LEAN_AND_MEAN
#endif
#include <io.h>
#include <windows.h>

typedef SRWLOCK cg_mutex;
typedef CONDITION_VARIABLE cg_condition;
typedef HANDLE cg_thread;
#define cg_mutex_init InitializeSRWLock
#define cg_mutex_destroy(mutex) (void)(mutex)
#define cg_lock AcquireSRWLockExclusive
#define cg_unlock ReleaseSRWLockExclusive
#define cg_condition_init InitializeConditionVariable
#define cg_condition_destroy(condition) (void)(condition)
#define cg_wait(condition, mutex) SleepConditionVariableSRW(condition, mutex, INFINITE, 0)
#define cg_wake WakeAllConditionVariable
#define cg_yield SwitchToThread
#define cg_process() (long)GetCurrentProcessId()

static DWORD WINAPI cg_thread_main(void *helper) {
  cg_help(helper);
  return 0;
}

static bool cg_start(cg_thread *thread, void *helper) {
  *thread = CreateThread(NULL, CG_HELPER_STACK, cg_thread_main, helper, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
  return *thread != NULL;
}

static void cg_join(cg_thread thread) {
  WaitForSingleObject(thread, INFINITE);
  CloseHandle(thread);
}

static bool cg_map(const char *path, struct cg_mapping *mapping) {
  FILE *file = fopen(path, "rb");
  if (!file) return false;
  int64_t bytes = _filelengthi64(_fileno(file));
  HANDLE handle = (HANDLE)_get_osfhandle(_fileno(file));
  HANDLE object = bytes > 0 ? CreateFileMappingA(handle, NULL, PAGE_READONLY, 0, 0, NULL) : NULL;
  mapping->at = object ? MapViewOfFile(object, FILE_MAP_READ, 0, 0, 0) : NULL;
  mapping->bytes = mapping->at ? (size_t)bytes : 0;
  if (object) CloseHandle(object);
  fclose(file);
  errno = EIO;
  return mapping->at || bytes == 0;
}

static void cg_unmap(struct cg_mapping mapping) {
  if (mapping.at) UnmapViewOfFile(mapping.at);
}

#define cg_resolve(path) _fullpath(NULL, path, 0)
#define cg_is_special(path) false
#define cg_open_new(path, like) fopen(path, "wb")
#define cg_flush_to_disk(file) (_commit(_fileno(file)) == 0)
#define cg_rename(from, to) (errno = EACCES, MoveFileExA(from, to, MOVEFILE_REPLACE_EXISTING) != 0)

#else

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

typedef pthread_mutex_t cg_mutex;
typedef pthread_cond_t cg_condition;
typedef pthread_t cg_thread;
#define cg_mutex_init(mutex) pthread_mutex_init(mutex, NULL)
#define cg_mutex_destroy pthread_mutex_destroy
#define cg_lock pthread_mutex_lock
#define cg_unlock pthread_mutex_unlock
#define cg_condition_init(condition) pthread_cond_init(condition, NULL)
#define cg_condition_destroy pthread_cond_destroy
#define cg_wait pthread_cond_wait
#define cg_wake pthread_cond_broadcast
#define cg_yield sched_yield
#define cg_process() (long)getpid()
#define cg_join(thread) pthread_join(thread, NULL)

static void *cg_thread_main(void *helper) {
  cg_help(helper);
  return NULL;
}

static bool cg_start(cg_thread *thread, void *helper) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, CG_HELPER_STACK);
  bool started = pthread_create(thread, &attributes, cg_thread_main, helper) == 0;
  pthread_attr_destroy(&attributes);
  return started;
}

// Whatever has no bytes to map, such as a pipe or a folder, counts as empty.
static bool cg_map(const char *path, struct cg_mapping *mapping) {
  int file = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  if (file < 0) return false;
  struct stat status;
  size_t bytes = fstat(file, &status) == 0 && S_ISREG(status.st_mode) ? (size_t)status.st_size : 0;
  void *at = bytes ? mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, file, 0) : NULL;
  close(file);
  if (at == MAP_FAILED) return false;
  *mapping = (struct cg_mapping){at, bytes};
  return true;
}

static void cg_unmap(struct cg_mapping mapping) {
  if (mapping.at) munmap((void *)mapping.at, mapping.bytes);
}

static bool cg_is_special(const char *path) {
  struct stat status;
  return stat(path, &status) == 0 && !S_ISREG(status.st_mode);
}

// With the permissions of the file `like`, if there is one.
static FILE *cg_open_new(const char *path, const char *like) {
  struct stat old;
  bool exists = stat(like, &old) == 0;
  if (exists && access(like, W_OK) != 0) return NULL;
  int descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, exists ? 0600 : 0666);
  if (descriptor < 0) return NULL;
  if (exists) {
    bool has_group = fchown(descriptor, (uid_t)-1, old.st_gid) == 0;
    fchmod(descriptor, old.st_mode & (has_group ? 0777 : 0707));
  }
  FILE *file = fdopen(descriptor, "wb");
  if (!file) close(descriptor);
  return file;
}

#define cg_resolve(path) realpath(path, NULL)
#define cg_flush_to_disk(file) (fsync(fileno(file)) == 0)
#define cg_rename(from, to) (rename(from, to) == 0)

#endif

// Has `fill` write a file that takes the place of the one at `path` only once it is whole.
static bool cg_replace(const char *path, bool (*fill)(FILE *file, void *context), void *context) {
  if (cg_is_special(path)) {  // a device or a pipe must not be replaced
    FILE *file = fopen(path, "wb");
    bool is_filled = file && fill(file, context);
    return file && fclose(file) == 0 && is_filled;
  }
  char *resolved = cg_resolve(path);
  const char *target = resolved ? resolved : path;
  size_t room = strlen(target) + 64;
  char *partial = malloc(room);
  if (partial) snprintf(partial, room, "%s.%ld.%p.partial", target, cg_process(), (void *)partial);
  FILE *file = partial ? cg_open_new(partial, target) : NULL;
  bool is_done = file && fill(file, context) && fflush(file) == 0 && cg_flush_to_disk(file);
  is_done = file && fclose(file) == 0 && is_done && cg_rename(partial, target);
  int reason = errno;
  if (file && !is_done) remove(partial);
  free(partial);
  free(resolved);
  errno = reason;
  return is_done;
}
