// Stands in for Intel's AMX on a CPU without it: a handler of SIGILL that does what each tile instruction would.
// Where the hardware or Linux would fault, it notes why and goes on, so that a test can report it.
#define _GNU_SOURCE
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>
#include <xmmintrin.h>

enum { TILES = 8, ROWS = 16, BYTES = 64, WORDS = BYTES / 4 };
enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };

struct shapes {
  uint8_t palette, start_row, reserved[14];
  uint16_t bytes[16];
  uint8_t rows[16];
};

static _Thread_local struct shapes shapes;
static _Thread_local uint32_t tiles[TILES][ROWS][WORDS];
static struct sigaction former;

const char *_Atomic fault;
atomic_int products, configured_threads;
bool is_permitted, is_broken;

#define REQUIRE(condition, why) \
  if (!(condition)) {           \
    fault = why;                \
    return;                     \
  }
#define REQUIRE_TILE(tile)                                               \
  REQUIRE(is_permitted, "the process has not asked for the tiles")       \
  REQUIRE(shapes.palette, "the tiles are not configured")                \
  REQUIRE(tile < TILES && shapes.rows[tile], "the tile has no shape")    \
  REQUIRE(shapes.bytes[tile] % 4 == 0, "a row is not made of whole words")

static void configure(struct shapes new) {
  REQUIRE(new.palette <= 1, "there is no such palette")
  for (int i = 0; new.palette && i < 16; i++) {
    REQUIRE(i >= 14 || !new.reserved[i], "a reserved byte is set")
    REQUIRE(new.bytes[i] <= BYTES * (i < TILES) && new.rows[i] <= ROWS * (i < TILES), "a tile is too large")
    REQUIRE(!new.bytes[i] == !new.rows[i], "a tile has only rows, or only columns")
  }
  configured_threads += new.palette - shapes.palette;
  shapes = new.palette ? new : (struct shapes){0};
  memset(tiles, 0, sizeof tiles);
}

static void clear(int tile) {
  REQUIRE_TILE(tile)
  memset(tiles[tile], 0, sizeof tiles[tile]);
  shapes.start_row = 0;
}

static void move(int tile, char *address, int64_t stride, bool stores) {
  REQUIRE_TILE(tile)
  REQUIRE(shapes.start_row < shapes.rows[tile], "the first row is beyond the last")
  if (!stores) memset(tiles[tile][shapes.start_row], 0, (ROWS - shapes.start_row) * BYTES);
  for (int row = shapes.start_row; row < shapes.rows[tile]; row++) {
    void *inside = tiles[tile][row], *outside = address + row * stride;
    memcpy(stores ? outside : inside, stores ? inside : outside, shapes.bytes[tile]);
  }
  shapes.start_row = 0;
}

static float as_float(uint32_t bits) {
  float x;
  return memcpy(&x, &bits, 4), x;
}

// The even and the odd halves are summed apart. Denormals are zeros, whatever the thread's MXCSR says.
static void multiply(int sums, int left, int right) {
  REQUIRE_TILE(sums) REQUIRE_TILE(left) REQUIRE_TILE(right)
  REQUIRE(sums != left && sums != right && left != right, "a tile is two operands")
  REQUIRE(shapes.rows[sums] == shapes.rows[left] && shapes.bytes[sums] == shapes.bytes[right] &&
              shapes.bytes[left] / 4 == shapes.rows[right],
          "the shapes do not match")
  _mm_setcsr(0x9fc0);  // until the handler returns
  for (int row = 0; row < shapes.rows[sums]; row++) {
    float even[WORDS] = {0}, odd[WORDS] = {0};
    for (int step = is_broken; step < shapes.rows[right]; step++)
      for (int column = 0; column < WORDS; column++) {
        uint32_t x = tiles[left][row][step], y = tiles[right][step][column];
        even[column] += as_float(x << 16) * as_float(y << 16);
        odd[column] += as_float(x & 0xffff0000) * as_float(y & 0xffff0000);
      }
    for (int column = 0; column < shapes.bytes[sums] / 4; column++) {
      float total = as_float(tiles[sums][row][column]) + (even[column] + odd[column]);
      memcpy(&tiles[sums][row][column], &total, 4);
    }
  }
  shapes.start_row = 0;
  products++;
}

// Returns its length, or 0 if it is none that we know. All have a VEX prefix of three bytes, for the map 0F38.
static int execute(const uint8_t *code, const greg_t *registers) {
  static const int names[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                              REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  if (code[0] != 0xc4 || (code[1] & 0x1f) != 2 || code[2] & 0x84) return 0;
  int high = ~code[1] >> 5, third = ~code[2] >> 3 & 15, prefix = code[2] & 3, opcode = code[3];
  int mode = code[4] >> 6, first = (code[4] >> 3 & 7) | (high & 4) << 1, second = (code[4] & 7) | (high & 1) << 3;
  int length = 5;
  bool has_index_byte = mode != 3 && second % 8 == 4;
  int64_t base = 0, stride = 0;
  if (has_index_byte) {
    int index = (code[5] >> 3 & 7) | (high & 2) << 2;
    stride = index == 4 ? 0 : registers[names[index]] * (1 << (code[5] >> 6));
    second = (code[length++] & 7) | (high & 1) << 3;
  }
  if (mode != 3) {
    bool has_base = mode != 0 || second % 8 != 5;
    int32_t offset = mode == 1 ? (int8_t)code[length++] : 0;
    if (mode == 2 || !has_base) memcpy(&offset, code + length, 4), length += 4;
    base = offset + (has_base ? registers[names[second]] : has_index_byte ? 0 : (int64_t)(code + length));
  }

  if (opcode == 0x5c && prefix == PREFIX_F3 && mode == 3) multiply(first, second, third);
  else if (third) return 0;
  else if (opcode == 0x4b && prefix != NO_PREFIX && has_index_byte) move(first, (char *)base, stride, prefix == PREFIX_F3);
  else if (opcode == 0x49 && prefix == PREFIX_F2 && mode == 3 && second == 0) clear(first);
  else if (opcode == 0x49 && prefix == NO_PREFIX && code[4] == 0xc0) configure((struct shapes){0});
  else if (opcode == 0x49 && prefix == NO_PREFIX && mode != 3 && first == 0) configure(*(struct shapes *)(base + stride));
  else return 0;
  return length;
}

void uninstall(void) { sigaction(SIGILL, &former, NULL); }

static void handle(int signal, siginfo_t *information, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  greg_t start = registers[REG_RIP];
  for (int length; (length = execute((const uint8_t *)registers[REG_RIP], registers));) registers[REG_RIP] += length;
  if (registers[REG_RIP] == start) uninstall();  // so that it faults again, for good
}

void install(void) { sigaction(SIGILL, &(struct sigaction){.sa_sigaction = handle, .sa_flags = SA_SIGINFO}, &former); }
