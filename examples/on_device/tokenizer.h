// Byte-level BPE, over the tables that export.py writes. The name of a special token is ordinary text here.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum kind { OTHER, LETTER, NUMBER, SPACE, END };

struct merge {
  int32_t left, right, rank, result;
};

struct range {
  int32_t start, kind;  // of the code points from there on
};

struct tokenizer {
  int32_t token_count, merge_count, range_count, splits_digits, end_of_text;
  int32_t byte_tokens[256];  // -1 for a byte that the model never saw
  struct merge merges[];     // in order. Then come the ranges, where each token's text starts, and the texts.
};

static const struct range *ranges(const struct tokenizer *t) { return (const void *)(t->merges + t->merge_count); }

static const char *decode(const struct tokenizer *t, int64_t token, int *length) {
  const int32_t *starts = (const void *)(ranges(t) + t->range_count);
  if (token >= t->token_count) return *length = 0, "";  // a model may have rows to spare
  *length = starts[token + 1] - starts[token];
  return (const char *)(starts + t->token_count + 1) + starts[token];
}

// Of the character that `*text` points to, which moves on past it.
static enum kind read_kind(const struct tokenizer *t, const char **text) {
  int32_t code = (unsigned char)**text;
  if (!code) return END;
  int more = (code >= 0xc0) + (code >= 0xe0) + (code >= 0xf0);
  if (more) code &= 0x3f >> more;
  for (++*text; more-- && (**text & 0xc0) == 0x80; ++*text) code = code << 6 | (**text & 0x3f);
  int found = 0;
  while (found + 1 < t->range_count && ranges(t)[found + 1].start <= code) found++;
  return ranges(t)[found].kind;
}

// No merge crosses the end of a word: a contraction, or a run of one kind with any space before it.
static const char *word_end(const struct tokenizer *t, const char *word) {
  static const char *const contractions[] = {"'s", "'t", "'re", "'ve", "'m", "'ll", "'d"};
  for (size_t i = 0; i < sizeof contractions / sizeof *contractions; i++) {
    if (!strncmp(word, contractions[i], strlen(contractions[i]))) return word + strlen(contractions[i]);
  }
  const char *last = word, *end = word;
  enum kind kind = read_kind(t, &end);
  if (kind == NUMBER && t->splits_digits) return end;
  for (;;) {
    const char *further = end;
    enum kind next = read_kind(t, &further);
    if (next == END || (next == NUMBER && t->splits_digits)) return end;
    if (*word == ' ' && last == word) kind = next;
    if (next != kind) return kind == SPACE && last > word ? last : end;  // the next word gets the last space
    last = end;
    end = further;
  }
}

static int compare_merges(const void *a, const void *b) {
  const struct merge *x = a, *y = b;
  return x->left != y->left ? x->left - y->left : x->right - y->right;
}

// Makes the best merge, in place, until none is left. Returns how many tokens remain.
static size_t merge_word(const struct tokenizer *t, int64_t *tokens, size_t count) {
  for (;; count--) {
    const struct merge *best = NULL;
    size_t at = 0;
    for (size_t i = 0; i + 1 < count; i++) {
      struct merge pair = {(int32_t)tokens[i], (int32_t)tokens[i + 1], 0, 0};
      const struct merge *found = bsearch(&pair, t->merges, t->merge_count, sizeof pair, compare_merges);
      if (found && (!best || found->rank < best->rank)) best = found, at = i;
    }
    if (!best) return count;
    tokens[at] = best->result;
    memmove(tokens + at + 1, tokens + at + 2, (count - at - 2) * sizeof *tokens);
  }
}

// `tokens` has room for one to each byte. Returns how many there are.
static size_t encode(const struct tokenizer *t, const char *text, int64_t *tokens) {
  size_t count = 0;
  while (*text) {
    size_t length = 0;
    for (const char *end = word_end(t, text); text < end; text++) {
      int32_t token = t->byte_tokens[(unsigned char)*text];
      if (token >= 0) tokens[count + length++] = token;
    }
    count += merge_word(t, tokens + count, length);
  }
  return count;
}
