// ---- Find the state's tensors in a safetensors file. Nothing in the file is trusted. ----

// A cursor in the header's JSON. After a fault it stays at the end, so that every loop stops.
struct cg_reader {
  const unsigned char *at, *end;
  bool is_broken;
};

// Text that is cut off where its room ends.
struct cg_text {
  char *at;
  size_t length, room;
};

static void cg_append(struct cg_text *text, uint32_t byte) {
  if (text->length + 1 < text->room) text->at[text->length++] = (char)byte;
  text->at[text->length] = 0;
}

static void cg_require(struct cg_reader *reader, bool holds) {
  if (!holds) *reader = (struct cg_reader){reader->end, reader->end, true};
}

static unsigned cg_next(struct cg_reader *reader) {
  cg_require(reader, reader->at < reader->end);
  return reader->is_broken ? 0 : *reader->at++;
}

static void cg_skip_space(struct cg_reader *reader) {
  while (reader->at < reader->end && *reader->at && strchr(" \t\n\r", *reader->at)) reader->at++;
}

static bool cg_accept(struct cg_reader *reader, const char *token) {
  cg_skip_space(reader);
  size_t length = strlen(token);
  bool is_there = (size_t)(reader->end - reader->at) >= length && memcmp(reader->at, token, length) == 0;
  if (is_there) reader->at += length;
  return is_there;
}

static void cg_expect(struct cg_reader *reader, const char *token) { cg_require(reader, cg_accept(reader, token)); }

// Whether an object or an array has another item, after `count` of them. `brackets` opens and closes it.
static bool cg_has_item(struct cg_reader *reader, int64_t count, const char *brackets) {
  const char opening[] = {brackets[0], 0};
  if (count == 0) cg_expect(reader, opening);
  if (cg_accept(reader, brackets + 1)) return false;
  if (count > 0) cg_expect(reader, ",");
  return !reader->is_broken;
}

// Where a character stands among `choices`.
static size_t cg_read_choice(struct cg_reader *reader, const char *choices) {
  unsigned byte = cg_next(reader);
  const char *found = byte ? strchr(choices, (int)byte) : NULL;
  cg_require(reader, found != NULL);
  return found ? (size_t)(found - choices) : 0;
}

static uint32_t cg_read_hex(struct cg_reader *reader) {
  uint32_t code = 0;
  for (int i = 0; i < 4; i++) {
    code = code * 16 + cg_read_choice(reader, "0123456789abcdef0123456789ABCDEF") % 16;
  }
  return code;
}

// What follows a backslash, as UTF-8.
static void cg_read_escape(struct cg_reader *reader, struct cg_text *text) {
  uint32_t code = (uint32_t) "\"\\/\b\f\n\r\t"[cg_read_choice(reader, "\"\\/bfnrtu")];
  if (!code) code = cg_read_hex(reader);
  if (code >> 10 == 0xd800 >> 10 && cg_accept(reader, "\\u")) {
    code = 0x10000 + ((code & 0x3ff) << 10 | (cg_read_hex(reader) & 0x3ff));
  }
  int more = (code >= 0x80 || !code) + (code >= 0x800) + (code >= 0x10000);  // a 0 must not end the text
  cg_append(text, more ? 0xff80u >> more | code >> 6 * more : code);
  while (more--) cg_append(text, 0x80 | (code >> 6 * more & 0x3f));
}

static void cg_read_string(struct cg_reader *reader, struct cg_text *text) {
  cg_expect(reader, "\"");
  for (unsigned byte; (byte = cg_next(reader)) != '"' && !reader->is_broken;) {
    cg_require(reader, byte >= ' ');
    if (byte == '\\') {
      cg_read_escape(reader, text);
    } else {
      cg_append(text, byte);
    }
  }
}

static void cg_read_key(struct cg_reader *reader, char *key, size_t room) {
  *key = 0;
  cg_read_string(reader, &(struct cg_text){key, 0, room});
  cg_expect(reader, ":");
}

// Its digits go to `text` as well.
static uint64_t cg_read_number(struct cg_reader *reader, struct cg_text *text) {
  uint64_t value = 0;
  int digits = 0;
  for (cg_skip_space(reader); reader->at < reader->end && *reader->at >= '0' && *reader->at <= '9'; digits++) {
    cg_append(text, *reader->at);
    value = value * 10 + (uint64_t)(*reader->at++ - '0');
  }
  cg_require(reader, digits > 0 && digits < 19);
  return value;
}

struct cg_stored {
  char dtype[16], shape[64 * 20 + 16];  // the shape as 4,3
  uint64_t offsets[2];
};

static void cg_read_tensor(struct cg_reader *reader, struct cg_stored *tensor) {
  char key[16];
  struct cg_text shape = {tensor->shape, 0, sizeof tensor->shape}, nowhere = {key, 0, 1};
  unsigned seen = 0;
  *tensor->dtype = *tensor->shape = 0;
  for (int64_t count = 0; cg_has_item(reader, count, "{}"); count++) {
    cg_read_key(reader, key, sizeof key);
    unsigned field = !strcmp(key, "dtype") ? 1 : !strcmp(key, "shape") ? 2 : !strcmp(key, "data_offsets") ? 4 : 0;
    cg_require(reader, field & ~seen);
    seen |= field;
    if (field == 1) cg_read_string(reader, &(struct cg_text){tensor->dtype, 0, sizeof tensor->dtype});
    for (int64_t axis = 0; field == 2 && cg_has_item(reader, axis, "[]"); axis++) {
      if (axis) cg_append(&shape, ',');
      cg_read_number(reader, &shape);
    }
    for (int end = 0; field == 4 && end < 2; end++) {
      cg_expect(reader, end ? "," : "[");
      tensor->offsets[end] = cg_read_number(reader, &nowhere);
      if (end) cg_expect(reader, "]");
    }
  }
  cg_require(reader, seen == 7);
}

static int cg_compare_name(const void *name, const void *slot) {
  return strcmp(name, ((const struct cg_slot *)slot)->name);
}

enum { CG_NAME_BYTES = CG_LONGEST_NAME + 256 };

// An entry of the metadata may tie a slot's name to the one that its tensor is stored under. `ties` gets where
// each such value begins.
static void cg_read_metadata(struct cg_reader *reader, const unsigned char **ties) {
  char key[CG_NAME_BYTES];
  if (cg_accept(reader, "null")) return;
  for (int64_t count = 0; cg_has_item(reader, count, "{}"); count++) {
    cg_read_key(reader, key, sizeof key);
    size_t state_count = (size_t)cg_layouts[CG_STATE].count;
    const struct cg_slot *slot = bsearch(key, cg_slots, state_count, sizeof *slot, cg_compare_name);
    if (slot) ties[slot - cg_slots] = reader->at;
    cg_read_string(reader, &(struct cg_text){key, 0, 1});
  }
}

// Whether a slot's tensor is the one that is stored under `name`.
static bool cg_is_stored_as(const struct cg_instance *self, int slot, const char *name, const unsigned char *end) {
  if (strcmp(name, cg_slots[slot].name) == 0) return true;
  if (!self->ties[slot]) return false;
  char home[CG_NAME_BYTES] = "";
  cg_read_string(&(struct cg_reader){self->ties[slot], end, false}, &(struct cg_text){home, 0, sizeof home});
  return strcmp(name, home) == 0;
}

// Whether it is a tensor of the model that no function uses.
static bool cg_is_unused(const char *name) {
  const char *const *unused = cg_unused;
  while (*unused && strcmp(*unused, name)) unused++;
  return *unused != NULL;
}

static bool cg_tensors_overlap(const struct cg_instance *self) {
  for (int a = 0; a < CG_SLOT_COUNT; a++) {
    for (int b = 0; b < a && self->found[a]; b++) {
      const unsigned char *first = self->found[a], *second = self->found[b];
      if (first == second && (self->ties[a] || self->ties[b])) continue;
      if (second && first < second + cg_slots[b].bytes && second < first + cg_slots[a].bytes) return true;
    }
  }
  return false;
}

// Reads the header up to the end of its next tensor, if there is one. `count` is of the items so far.
static bool cg_next_tensor(struct cg_instance *self, struct cg_reader *reader, int64_t *count, char *name,
                           struct cg_stored *tensor) {
  while (cg_has_item(reader, (*count)++, "{}")) {
    cg_read_key(reader, name, CG_NAME_BYTES);
    if (strcmp(name, "__metadata__")) {
      cg_read_tensor(reader, tensor);
      return !reader->is_broken;
    }
    cg_read_metadata(reader, self->ties);
  }
  return false;
}

// Sets `found` to each slot's bytes in the file, or to NULL.
static int cg_find_tensors(struct cg_instance *self, const char *path, struct cg_mapping file) {
  const char *broken = "%s is not a whole safetensors file";
  uint64_t length = 0, used = 0;
  if (file.bytes >= 8) memcpy(&length, file.at, 8);
  if (file.bytes < 8 || length > file.bytes - 8) return cg_fail(self, CG_FILE_ERROR, broken, path);
  struct cg_reader reader = {file.at + 8, file.at + 8 + length, false}, ahead = reader;
  uint64_t body = file.bytes - 8 - length;
  struct cg_stored tensor;
  char name[CG_NAME_BYTES], type[sizeof tensor];
  memset(self->found, 0, sizeof self->found);
  memset(self->ties, 0, sizeof self->ties);
  for (int64_t count = 0; cg_next_tensor(self, &ahead, &count, name, &tensor);) continue;  // for the ties
  for (int64_t count = 0; cg_next_tensor(self, &reader, &count, name, &tensor);) {
    uint64_t start = tensor.offsets[0], stop = tensor.offsets[1];
    bool is_known = false;
    snprintf(type, sizeof type, "%s[%s]", tensor.dtype, tensor.shape);
    for (int i = 0; i < cg_layouts[CG_STATE].count; i++) {
      const struct cg_slot *slot = &cg_slots[i];
      if (!cg_is_stored_as(self, i, name, reader.end)) continue;
      if (strcmp(type, slot->type) && strcmp(type, slot->saved_type)) {
        const char *format = "`%s` of %s must be %s, and is %s";
        return cg_fail(self, CG_FILE_ERROR, format, slot->name, path, slot->saved_type, type);
      }
      cg_require(&reader, start + (uint64_t)slot->bytes == stop && stop <= body && !self->found[i]);
      if (!reader.is_broken) self->found[i] = reader.end + start;
      is_known = true;
    }
    if (!is_known && !cg_is_unused(name)) {
      return cg_fail(self, CG_FILE_ERROR, "%s has `%s`, which the module's state has not", path, name);
    }
    cg_require(&reader, start <= stop && stop <= body);
    used += stop - start;
  }
  cg_skip_space(&reader);
  bool is_whole = !reader.is_broken && reader.at == reader.end && used == body && !cg_tensors_overlap(self);
  return is_whole ? 0 : cg_fail(self, CG_FILE_ERROR, broken, path);
}
