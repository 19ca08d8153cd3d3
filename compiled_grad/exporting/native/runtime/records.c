// ---- How a model is described ----

#include <stdbool.h>
#include <stdint.h>

// As in the header.
enum { CG_VALUE_ERROR = 1, CG_INDEX_ERROR, CG_RUNTIME_ERROR, CG_ASSERTION_ERROR, CG_MEMORY_ERROR, CG_FILE_ERROR };

struct cg_team;
typedef void (*cg_task)(void *job, int32_t number);

// All that compiled code knows of an instance.
struct cg_frame {
  const unsigned char **slots;
  const unsigned char *data;
  int64_t *words;        // the guards
  unsigned char *work;   // a call's arguments, results and temporaries
  unsigned char *saved;  // what a forward leaves for its backward
  void (*share)(struct cg_team *team, cg_task task, void *job, int32_t count);
  struct cg_team *team;
};

// Compiled code. It checks the call, fills in the report, and goes on only if `runs`. It returns the number of a
// failure, counted from 1, or 0.
typedef int32_t (*cg_entry)(struct cg_frame *frame, const int64_t *sizes, int64_t *report, int32_t runs);
enum { CG_AT_START, CG_ON_NEW_STATE, CG_FIRST_FUNCTION };           // among the entries
enum { CG_DETAIL, CG_WORK_BYTES, CG_SAVED_BYTES, CG_FIRST_PORT };  // in a report; a port has a start and a length

struct cg_variant {
  const char *name;
  const char *features;  // that the CPU must have, between spaces
  const cg_entry *entries;
};

// Its ports are its arguments, its results, and the new contents of the arguments that it writes.
struct cg_function {
  const char *name;
  const char *const *tensors;
  const int *written;
  int size_count, argument_count, result_count, written_count;
  int forward;  // the function whose saved values it makes or reads, or -1
};

// A tensor that lives in an instance. Those of the state come first, in the order of their names.
struct cg_slot {
  const char *name;
  const char *type, *saved_type;  // F32[4,3]. Complex numbers are pairs in the first.
  int64_t bytes;
  int64_t start;  // of its first contents in the data, or one of the values below
  unsigned itemsize;
  bool is_written;
};
enum { CG_IN_FILE = -1, CG_ZEROS = -2 };

// A safetensors file: a header from the data, then slots.
struct cg_layout {
  int64_t start, bytes;
  const int *slots;
  int count;
};
enum { CG_STATE, CG_TRAINABLE };

struct cg_failure {
  int kind;
  const char *text;
};
