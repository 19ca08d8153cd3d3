// Written by compiled_grad. A model as a C library, for $machines.
//
// Compile $name.c and link it with the objects beside it:  cc main.c DIR/*.[co] -lm -pthread
#ifndef COMPILED_GRAD_${name}_H
#define COMPILED_GRAD_${name}_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// An instance has a state of its own: weights, and any optimizer's and random state. Instances are
// independent. Calls on one instance from several threads take turns.
typedef struct $name $name;

// A function that returns an int returns 0, or one of these. A call that fails changes nothing: neither the
// state, nor an argument, nor a result.
enum {
  ${NAME}_VALUE_ERROR = 1,  // a bad size, pointer or value
  ${NAME}_INDEX_ERROR,      // an index out of range
  ${NAME}_RUNTIME_ERROR,    // another check, or a backward that cannot run
  ${NAME}_ASSERTION_ERROR,  // an `assert` of the model's
  ${NAME}_MEMORY_ERROR,     // the system refused memory or a thread
  ${NAME}_FILE_ERROR        // a file that cannot be read or written, or that does not fit
};

// The most stack that a call takes of the thread that makes it.
#define ${NAME}_STACK_BYTES $stack_bytes

// A new instance, with the state that it was exported with. If that is in a file of weights, use the next
// function instead. On failure both return NULL, and ${name}_error(NULL) says why.
$name *${name}_create(void);

// A new instance, with the whole state from a safetensors file. Large tensors that no function writes are
// mapped, not read, so nobody may write into that file while the instance lives. Replacing it is safe.
$name *${name}_create_from(const char *path);

void ${name}_destroy($name *self);

// The message of the instance's last failure, or "". With NULL, that of this thread's last failure to create one.
const char *${name}_error(const $name *self);

// The kind of CPU whose code the instance runs.
const char *${name}_cpu(const $name *self);

// How many threads share a call, the caller among them. It is 1 at first, and more than 32 count as 32.
int ${name}_set_threads($name *self, int count);

// Write a safetensors file, whole or not at all: the state, or only the parameters that require grad.
int ${name}_save_state($name *self, const char *path);
int ${name}_save_trainable($name *self, const char *path);

// Read one: the whole state, or whichever of its tensors the file has.
int ${name}_load_state($name *self, const char *path);
int ${name}_load_partial($name *self, const char *path);

// The model's functions take any dynamic sizes, then their arguments, then room for their results. A tensor is
// a dense, row-major array, which needs no alignment or padding. A float16 or a bfloat16 is passed as its bits.
// In a shape, a//b is the quotient, rounded down.
// A call allocates memory only when dynamic sizes need more than ever before.

$declarations

#ifdef __cplusplus
}
#endif

#endif
