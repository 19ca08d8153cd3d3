// Written by compiled_grad. See $name.h.

// Without these, a strict C99 compiler hides the system's functions.
#ifndef _DEFAULT_SOURCE
#define _DEFAULT_SOURCE 1
#endif
#ifndef _DARWIN_C_SOURCE
#define _DARWIN_C_SOURCE 1
#endif
#ifndef _CRT_SECURE_NO_WARNINGS
#define _CRT_SECURE_NO_WARNINGS 1
#endif

// The work is done in the objects, so this file had better be small than fast.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("Os")
#endif

#include "$name.h"

$records
// ---- This model ----

#define CG_KEEPS_DENORMALS $keeps_denormals
#define CG_CREATE_FROM "${name}_create_from"
$tables

$runtime
// ---- The header's functions ----

$name *${name}_create(void) { return ($name *)cg_create(false, NULL); }

$name *${name}_create_from(const char *cg_path) { return ($name *)cg_create(true, cg_path); }

void ${name}_destroy($name *cg_self) { cg_destroy((struct cg_instance *)cg_self); }

const char *${name}_error(const $name *cg_self) { return cg_error((const struct cg_instance *)cg_self); }

const char *${name}_cpu(const $name *cg_self) { return cg_cpu((const struct cg_instance *)cg_self); }

int ${name}_set_threads($name *cg_self, int cg_count) {
  return cg_set_threads((struct cg_instance *)cg_self, cg_count);
}

int ${name}_save_state($name *cg_self, const char *cg_path) {
  return cg_on_file((struct cg_instance *)cg_self, cg_save, cg_path, true);
}

int ${name}_save_trainable($name *cg_self, const char *cg_path) {
  return cg_on_file((struct cg_instance *)cg_self, cg_save, cg_path, false);
}

int ${name}_load_state($name *cg_self, const char *cg_path) {
  return cg_on_file((struct cg_instance *)cg_self, cg_load, cg_path, true);
}

int ${name}_load_partial($name *cg_self, const char *cg_path) {
  return cg_on_file((struct cg_instance *)cg_self, cg_load, cg_path, false);
}

$definitions
