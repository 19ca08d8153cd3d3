// Generate text from 4-bit weights, and fine-tune an adapter, with nothing but the C library:
//
//     python export.py
//     cc -O2 main.c lm/*.[co] -Ilm -lm -pthread -o lm/main && cd lm
//     ./main generate "The best way to learn a language is" 40
//     ./main tune notes.txt 30 adapter.safetensors
//     ./main generate "The best way to learn a language is" 40 adapter.safetensors
//
// It uses every core, or as many threads as OMP_NUM_THREADS says.

#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "lm.h"
#include "tokenizer.h"

enum { BATCH = 2, CONTEXT = 64, POSITIONS = 256 };  // as in export.py

static lm *model;
static const struct tokenizer *tokenizer;

static void fail(const char *message, const char *detail) {
  fprintf(stderr, "%s%s\n", message, detail);
  exit(1);
}

static void check(int status) {
  if (status) fail(lm_error(model), "");
}

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

// With a 0 after it.
static void *read_file(const char *path) {
  FILE *file = fopen(path, "rb");
  long bytes = file && fseek(file, 0, SEEK_END) == 0 ? ftell(file) : -1;
  char *data = bytes < 0 ? NULL : calloc((size_t)bytes + 1, 1);
  if (!data || fseek(file, 0, SEEK_SET) || fread(data, 1, bytes, file) != (size_t)bytes) fail("cannot read ", path);
  fclose(file);
  return data;
}

static int64_t *tokens_of(const char *text, size_t *count) {
  int64_t *tokens = calloc(strlen(text) + 1, sizeof *tokens);
  if (!tokens) fail("out of memory", "");
  *count = encode(tokenizer, text, tokens);
  return tokens;
}

// The model's cache remembers each token that it is given.
static void generate(const char *prompt, int wanted) {
  size_t count;
  int64_t *tokens = tokens_of(prompt, &count), token;
  if (count == 0 || count + wanted > POSITIONS) fail("give a prompt, and ask for at most 256 tokens with it", "");
  for (size_t i = 0; i + 1 < count; i++) check(lm_next(model, &tokens[i], &token));
  token = tokens[count - 1];
  printf("%s", prompt);
  double start = seconds();
  int made = 0, length;
  while (made < wanted) {
    check(lm_next(model, &token, &token));
    made++;
    if (token == tokenizer->end_of_text) break;
    const char *text = decode(tokenizer, token, &length);
    fwrite(text, 1, length, stdout);
    fflush(stdout);
  }
  printf("\n");
  fprintf(stderr, "%.1f tokens a second\n", made / (seconds() - start));
  free(tokens);
}

// Each step takes the next windows of the text, and goes round at its end.
static void tune(const char *path, int steps, const char *adapter) {
  size_t count, at = 0;
  char *text = read_file(path);
  int64_t *tokens = tokens_of(text, &count), windows[BATCH * CONTEXT];
  if (count < CONTEXT) fail("too few tokens in ", path);
  double start = seconds();
  for (int step = 1; step <= steps; step++) {
    float loss;
    for (int i = 0; i < BATCH * CONTEXT; i++) windows[i] = tokens[at++ % count];
    check(lm_train_step(model, windows, &loss));
    printf("step %d: loss %.4f\n", step, loss);
    fflush(stdout);
  }
  fprintf(stderr, "%.2f seconds a step\n", (seconds() - start) / steps);
  check(lm_save_trainable(model, adapter));
  free(tokens);
  free(text);
}

int main(int argc, char **argv) {
  bool generates = (argc == 4 || argc == 5) && !strcmp(argv[1], "generate");
  bool tunes = argc == 5 && !strcmp(argv[1], "tune");
  if (!(generates || tunes) || atoi(argv[3]) < 1) {
    fail("usage: main generate PROMPT TOKENS [ADAPTER]\n", "       main tune TEXT_FILE STEPS ADAPTER");
  }
  tokenizer = read_file("tokenizer.bin");
  model = lm_create_from("weights.safetensors");
  check(model == NULL);
  const char *threads = getenv("OMP_NUM_THREADS");
  check(lm_set_threads(model, threads ? atoi(threads) : (int)sysconf(_SC_NPROCESSORS_ONLN)));
  if (generates && argc == 5) check(lm_load_partial(model, argv[4]));
  if (generates) generate(argv[2], atoi(argv[3]));
  if (tunes) tune(argv[2], atoi(argv[3]), argv[4]);
  lm_destroy(model);
}
