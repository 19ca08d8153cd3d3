// ---- The state: where it starts from, and how it is saved and loaded. ----

enum { CG_WORTH_MAPPING = 64 << 10, CG_LEAST_PAGE = 4096 };  // bytes

static CG_THREAD_LOCAL char cg_creation_message[CG_MESSAGE_BYTES];

static const char *cg_error(const struct cg_instance *self) { return self ? self->message : cg_creation_message; }

// Maps a file, which the caller unmaps in any case, and finds its tensors. An empty cache may always be left out.
static int cg_read(struct cg_instance *self, const char *path, bool whole, struct cg_mapping *file) {
  if (!cg_map(path, file)) return cg_fail(self, CG_FILE_ERROR, "%s: %s", path, strerror(errno));
  int status = cg_find_tensors(self, path, *file);
  for (int i = 0; !status && whole && i < cg_layouts[CG_STATE].count; i++) {
    if (!self->found[i] && cg_slots[i].start != CG_ZEROS) {
      status = cg_fail(self, CG_FILE_ERROR, "%s lacks `%s` of the module's state", path, cg_slots[i].name);
    }
  }
  return status;
}

static int cg_load(struct cg_instance *self, const char *path, bool whole) {
  struct cg_mapping file = {NULL, 0};
  int status = cg_read(self, path, whole, &file), count = cg_layouts[CG_STATE].count;
  for (int i = 0; !status && i < count; i++) {
    if (self->found[i] || whole) status = cg_reserve(self, &self->own[i], cg_slots[i].bytes);
  }
  for (int i = 0; !status && i < count; i++) {
    if (self->found[i]) cg_copy(self->own[i].at, self->found[i], (size_t)cg_slots[i].bytes);
    if (!self->found[i] && whole) memset(self->own[i].at, 0, (size_t)cg_slots[i].bytes);
    if (self->found[i] || whole) self->slots[i] = self->own[i].at;
  }
  cg_unmap(file);
  return status ? status : cg_enter(self, CG_ON_NEW_STATE, NULL, true);
}

struct cg_saving {
  const struct cg_instance *instance;
  const struct cg_layout *layout;
};

static bool cg_write(FILE *file, const unsigned char *data, int64_t bytes) {
  return fwrite(data, 1, (size_t)bytes, file) == (size_t)bytes;
}

static bool cg_write_slots(FILE *file, void *context) {
  const struct cg_saving *saving = context;
  const struct cg_layout *layout = saving->layout;
  bool is_written = cg_write(file, CG_DATA + layout->start, layout->bytes);
  for (const int *slot = layout->slots; is_written && slot < layout->slots + layout->count; slot++) {
    is_written = cg_write(file, saving->instance->slots[*slot], cg_slots[*slot].bytes);
  }
  return is_written;
}

static int cg_save(struct cg_instance *self, const char *path, bool whole) {
  struct cg_saving saving = {self, &cg_layouts[whole ? CG_STATE : CG_TRAINABLE]};
  if (cg_replace(path, cg_write_slots, &saving)) return 0;
  return cg_fail(self, CG_FILE_ERROR, "%s: %s", path, strerror(errno));
}

static int cg_on_file(struct cg_instance *self, int (*action)(struct cg_instance *, const char *, bool),
                      const char *path, bool whole) {
  if (!self) return CG_VALUE_ERROR;
  cg_lock(&self->mutex);
  int status = path ? action(self, path, whole) : cg_fail(self, CG_VALUE_ERROR, "the path is NULL");
  cg_unlock(&self->mutex);
  return status;
}

static bool cg_may_map(struct cg_mapping file, const struct cg_slot *slot, const unsigned char *found) {
  size_t start = (size_t)(found - file.at), readable = file.bytes + (0 - file.bytes) % CG_LEAST_PAGE;
  bool fits = start % slot->itemsize == 0 && start + (size_t)slot->bytes + CG_ALIGNMENT <= readable;
  return fits && slot->bytes >= CG_WORTH_MAPPING;
}

// A slot that no function writes stays in the data, or in the file.
static int cg_fill_slots(struct cg_instance *self) {
  bool needs_file = false;
  for (int i = 0; i < CG_SLOT_COUNT; i++) {
    const struct cg_slot *slot = &cg_slots[i];
    const unsigned char *found = self->found[i];
    if (!found && slot->start == CG_IN_FILE) {
      return cg_fail(self, CG_FILE_ERROR, "this model's weights are in a file: pass its path to " CG_CREATE_FROM);
    }
    const unsigned char *source = found ? found : slot->start == CG_ZEROS ? NULL : CG_DATA + slot->start;
    if (source && !slot->is_written && (!found || cg_may_map(self->weights, slot, found))) {
      self->slots[i] = source;
      needs_file |= found != NULL;
      continue;
    }
    if (cg_reserve(self, &self->own[i], slot->bytes)) return CG_MEMORY_ERROR;
    if (source) cg_copy(self->own[i].at, source, (size_t)slot->bytes);
    self->slots[i] = self->own[i].at;
  }
  if (!needs_file) {
    cg_unmap(self->weights);
    self->weights.at = NULL;
  }
  return 0;
}

// For each function whose sizes are static, so that no call of it allocates.
static int cg_make_all_room(struct cg_instance *self) {
  int status = 0;
  for (int i = 0; !status && i < CG_FUNCTION_COUNT; i++) {
    if (cg_functions[i].size_count || cg_enter(self, CG_FIRST_FUNCTION + i, NULL, false)) continue;
    status = cg_make_room(self, i);
    if (!status && cg_functions[i].forward == i) status = cg_reserve(self, &self->saved[i], self->spare[i].bytes);
  }
  return status;
}

static int cg_set_up(struct cg_instance *self, bool from_file, const char *path) {
  self->frame = (struct cg_frame){self->slots, CG_DATA, self->words, NULL, NULL, cg_share, NULL};
  if (!(self->variant = cg_best_variant())) {
    const char *plainest = cg_variants[CG_VARIANT_COUNT - 1].name;
    return cg_fail(self, CG_RUNTIME_ERROR, "this CPU cannot run the model's code, which needs %s", plainest);
  }
  if (from_file && !path) return cg_fail(self, CG_VALUE_ERROR, "the path is NULL");
  int status = from_file ? cg_read(self, path, true, &self->weights) : 0;
  if (!status) status = cg_fill_slots(self);
  if (!status) status = cg_make_all_room(self);
  return status ? status : cg_enter(self, CG_AT_START, NULL, true);
}

static struct cg_instance *cg_create(bool from_file, const char *path) {
  struct cg_instance *self = calloc(1, sizeof *self);
  if (self) cg_mutex_init(&self->mutex);
  if (self && cg_set_up(self, from_file, path) == 0) return self;
  const char *message = self ? self->message : "out of memory";
  snprintf(cg_creation_message, CG_MESSAGE_BYTES, "%.*s", CG_MESSAGE_BYTES - 1, message);
  cg_destroy(self);
  return NULL;
}
