// Fine-tune the model that train.py wrote, with nothing but the C library:
//
//     compiled-grad compile model.vmfb --emit c -o model
//     cc -O2 fine_tune.c model/*.[co] -lm -pthread -o fine_tune && ./fine_tune

#include <stdio.h>
#include <stdlib.h>

#include "model/model.h"

enum { POINTS = 128 };

// A .npy file ends with its elements.
static void read_array(const char *path, void *array, size_t bytes) {
  FILE *file = fopen(path, "rb");
  if (!file || fseek(file, -(long)bytes, SEEK_END) || fread(array, 1, bytes, file) != bytes) {
    fprintf(stderr, "cannot read %s\n", path);
    exit(1);
  }
  fclose(file);
}

static void check(model *m, int status) {
  if (status) {
    fprintf(stderr, "%s\n", model_error(m));
    exit(1);
  }
}

static double accuracy(model *m, const float *x, const int64_t *y) {
  int64_t labels[POINTS], right = 0;
  check(m, model_predict(m, x, labels));
  for (int i = 0; i < POINTS; i++) right += labels[i] == y[i];
  return (double)right / POINTS;
}

int main(void) {
  float x[POINTS * 2], loss;
  int64_t y[POINTS];
  read_array("x.npy", x, sizeof x);
  read_array("y.npy", y, sizeof y);

  model *m = model_create();
  check(m, m == NULL);
  printf("accuracy before %.2f\n", accuracy(m, x, y));

  check(m, model_set_learning_rate(m, (double[]){0.05}));
  for (int step = 0; step < 10; step++) {
    check(m, model_train_step(m, x, y, &loss));
    printf("loss %.6g\n", loss);
  }
  check(m, model_save_state(m, "tuned.safetensors"));
  printf("accuracy after %.2f\n", accuracy(m, x, y));
  model_destroy(m);
}
