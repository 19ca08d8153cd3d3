// ---- An instance, and a call of one of its functions. ----

// As under `compile`, a tensor is followed by memory that can be read: CG_ALIGNMENT bytes of it.
enum { CG_ALIGNMENT = 64, CG_MESSAGE_BYTES = 2048 };

struct cg_block {
  void *allocation;
  unsigned char *at;
  int64_t bytes;
};

// Each array has one to spare, since C has no empty ones.
struct cg_instance {
  struct cg_frame frame;
  const struct cg_variant *variant;
  cg_mutex mutex;
  const unsigned char *slots[CG_SLOT_COUNT + 1];  // each in the data, in the weights, or in its own block
  struct cg_block own[CG_SLOT_COUNT + 1];
  struct cg_mapping weights;
  struct cg_block work;
  // A forward writes its spare, so that after a failure the backward still has the values of the call before.
  struct cg_block saved[CG_FUNCTION_COUNT], spare[CG_FUNCTION_COUNT];
  const unsigned char *found[CG_SLOT_COUNT + 1];  // in a file that is being read
  const unsigned char *ties[CG_SLOT_COUNT + 1];   // see `cg_read_metadata`
  int64_t words[CG_WORD_COUNT + 1], report[CG_REPORT_COUNT];
  char message[CG_MESSAGE_BYTES + 3 * CG_LONGEST_FAILURE];  // a detail may be that much longer than its place
};

static int cg_fail(struct cg_instance *self, int kind, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(self->message, sizeof self->message, format, arguments);
  va_end(arguments);
  return kind;
}

// A failure of the compiled code. The lines after its first quote the user, and stay as they are.
static int cg_report(struct cg_instance *self, int32_t number) {
  static const char place[] = "{detail}";
  const struct cg_failure *failure = cg_failures + number - 1;
  const char *text = failure->text, *end = text + strcspn(text, "\n");
  char *out = self->message;
  while (*text) {
    if (text < end && strncmp(text, place, strlen(place)) == 0) {
      out += snprintf(out, 21, "%lld", (long long)self->report[CG_DETAIL]);
      text += strlen(place);
    } else {
      *out++ = *text++;
    }
  }
  *out = 0;
  return failure->kind;
}

// A block that grows is all zeros. One that cannot stays as it is.
static int cg_reserve(struct cg_instance *self, struct cg_block *block, int64_t bytes) {
  if (block->at && bytes <= block->bytes) return 0;
  unsigned char *allocation = calloc(1, (size_t)bytes + 2 * CG_ALIGNMENT);
  if (!allocation) return cg_fail(self, CG_MEMORY_ERROR, "out of memory for %lld bytes", (long long)bytes);
  free(block->allocation);
  *block = (struct cg_block){allocation, allocation + (0 - (uintptr_t)allocation) % CG_ALIGNMENT, bytes};
  return 0;
}

static int cg_enter(struct cg_instance *self, int entry, const int64_t *sizes, bool runs) {
  uint64_t mode = cg_float_mode();
  cg_set_float_mode(CG_FLOAT_MODE);
  int32_t failure = self->variant->entries[entry](&self->frame, sizes, self->report, runs);
  cg_set_float_mode(mode);
  return failure ? cg_report(self, failure) : 0;
}

static int64_t cg_port_start(const struct cg_instance *self, int port) {
  return self->report[CG_FIRST_PORT + 2 * port];
}

static size_t cg_port_bytes(const struct cg_instance *self, int port) {
  return (size_t)self->report[CG_FIRST_PORT + 2 * port + 1];
}

// Makes the room that the last report asks for.
static int cg_make_room(struct cg_instance *self, int number) {
  int forward = cg_functions[number].forward;
  int status = cg_reserve(self, &self->work, self->report[CG_WORK_BYTES]);
  if (!status && forward == number) status = cg_reserve(self, &self->spare[number], self->report[CG_SAVED_BYTES]);
  self->frame.work = self->work.at;
  self->frame.saved = forward < 0 ? NULL : forward == number ? self->spare[forward].at : self->saved[forward].at;
  return status;
}

static bool cg_overlap(const struct cg_instance *self, const void *const *tensors, int a, int b) {
  uintptr_t first = (uintptr_t)tensors[a], second = (uintptr_t)tensors[b];
  size_t first_bytes = cg_port_bytes(self, a), second_bytes = cg_port_bytes(self, b);
  return first_bytes && second_bytes && first < second + second_bytes && second < first + first_bytes;
}

static int cg_check_tensors(struct cg_instance *self, const struct cg_function *function,
                            const void *const *tensors) {
  const char *const *names = function->tensors;
  int count = function->argument_count + function->result_count;
  for (int i = 0; i < count; i++) {
    if (!tensors[i] && cg_port_bytes(self, i)) {
      return cg_fail(self, CG_VALUE_ERROR, "`%s` of `%s` is NULL", names[i], function->name);
    }
  }
  for (const int *written = function->written; written < function->written + function->written_count; written++) {
    for (int i = 0; i < count; i++) {
      if (i != *written && cg_overlap(self, tensors, i, *written)) {
        const char *format = "`%s` writes to `%s`, which must not share memory with `%s`";
        return cg_fail(self, CG_VALUE_ERROR, format, function->name, names[*written], names[i]);
      }
    }
  }
  return 0;
}

static void cg_copy(const void *to, const void *from, size_t bytes) {
  if (bytes) memcpy((void *)to, from, bytes);
}

// Kernels see only the instance's own memory, so the caller's may lie anywhere.
static int cg_run(struct cg_instance *self, int number, const int64_t *sizes, const void *const *tensors) {
  const struct cg_function *function = &cg_functions[number];
  int status = cg_enter(self, CG_FIRST_FUNCTION + number, sizes, false);
  if (!status) status = cg_check_tensors(self, function, tensors);
  if (!status) status = cg_make_room(self, number);
  if (status) return status;
  int port = 0, count = function->argument_count + function->result_count;
  for (; port < function->argument_count; port++) {
    cg_copy(self->work.at + cg_port_start(self, port), tensors[port], cg_port_bytes(self, port));
  }
  if ((status = cg_enter(self, CG_FIRST_FUNCTION + number, sizes, true))) return status;
  for (; port < count + function->written_count; port++) {
    const void *to = tensors[port < count ? port : function->written[port - count]];
    cg_copy(to, self->work.at + cg_port_start(self, port), cg_port_bytes(self, port));
  }
  if (function->forward == number) {
    struct cg_block old = self->saved[number];
    self->saved[number] = self->spare[number];
    self->spare[number] = old;
  }
  return 0;
}

static int cg_call(struct cg_instance *self, int number, const int64_t *sizes, const void *const *tensors) {
  if (!self) return CG_VALUE_ERROR;
  cg_lock(&self->mutex);
  int status = cg_run(self, number, sizes, tensors);
  cg_unlock(&self->mutex);
  return status;
}

static int cg_resize_team(struct cg_instance *self, int count) {
  if (count < 1) return cg_fail(self, CG_VALUE_ERROR, "a call needs at least 1 thread, not %d", count);
  struct cg_team *old = self->frame.team, *team = count > 1 ? cg_new_team(count) : NULL;
  if (count > 1 && !team) return cg_fail(self, CG_MEMORY_ERROR, "the system refuses to start %d threads", count);
  if (old) cg_disband(old, old->threads);
  self->frame.team = team;
  return 0;
}

static int cg_set_threads(struct cg_instance *self, int count) {
  if (!self) return CG_VALUE_ERROR;
  cg_lock(&self->mutex);
  int status = cg_resize_team(self, count);
  cg_unlock(&self->mutex);
  return status;
}

static const char *cg_cpu(const struct cg_instance *self) { return self ? self->variant->name : ""; }

static void cg_destroy(struct cg_instance *self) {
  if (!self) return;
  cg_resize_team(self, 1);
  for (int i = 0; i < CG_SLOT_COUNT; i++) free(self->own[i].allocation);
  for (int i = 0; i < CG_FUNCTION_COUNT; i++) {
    free(self->saved[i].allocation);
    free(self->spare[i].allocation);
  }
  free(self->work.allocation);
  cg_unmap(self->weights);
  cg_mutex_destroy(&self->mutex);
  free(self);
}
