// ---- The CPU: which features it has, and how it rounds. ----

// A feature is there if one bit is set in the words that `cg_ask_cpu` fills.
struct cg_feature {
  char name[16];
  int word, bit;
};

#if defined(__x86_64__) || defined(_M_X64)

#include <emmintrin.h>
#define cg_relax _mm_pause

#ifdef _MSC_VER
#include <intrin.h>
#define cg_cpuid(words, leaf, part) __cpuidex((int *)(words), (int)(leaf), part)
#define cg_saved_registers() (uint32_t) _xgetbv(0)
#else
#include <cpuid.h>
#define cg_cpuid(words, leaf, part) __cpuid_count(leaf, part, (words)[0], (words)[1], (words)[2], (words)[3])
static uint32_t cg_saved_registers(void) {
  uint32_t low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}
#endif

#ifdef __linux__
#include <sys/syscall.h>
#define cg_may_use_tiles() (syscall(SYS_arch_prctl, 0x1023, 18) == 0)
#else
#define cg_may_use_tiles() true
#endif

enum { CG_BASIC_C, CG_EXTENDED_C, CG_SEVEN_B, CG_SEVEN_C, CG_SEVEN_D, CG_SEVEN_ONE_A, CG_CPU_WORDS };
static const struct cg_feature cg_features[] = {
  {"sse3", CG_BASIC_C, 0},             {"ssse3", CG_BASIC_C, 9},         {"fma", CG_BASIC_C, 12},
  {"sse4.1", CG_BASIC_C, 19},          {"sse4.2", CG_BASIC_C, 20},       {"avx", CG_BASIC_C, 28},
  {"f16c", CG_BASIC_C, 29},            {"sse4a", CG_EXTENDED_C, 6},      {"xop", CG_EXTENDED_C, 11},
  {"fma4", CG_EXTENDED_C, 16},         {"avx2", CG_SEVEN_B, 5},          {"avx512f", CG_SEVEN_B, 16},
  {"avx512dq", CG_SEVEN_B, 17},        {"avx512ifma", CG_SEVEN_B, 21},   {"avx512cd", CG_SEVEN_B, 28},
  {"avx512bw", CG_SEVEN_B, 30},        {"avx512vl", CG_SEVEN_B, 31},     {"avx512vbmi", CG_SEVEN_C, 1},
  {"avx512vbmi2", CG_SEVEN_C, 6},      {"avx512vnni", CG_SEVEN_C, 11},   {"avx512bitalg", CG_SEVEN_C, 12},
  {"avx512vpopcntdq", CG_SEVEN_C, 14}, {"amx-bf16", CG_SEVEN_D, 22},     {"avx512fp16", CG_SEVEN_D, 23},
  {"amx-tile", CG_SEVEN_D, 24},        {"amx-int8", CG_SEVEN_D, 25},     {"avx512bf16", CG_SEVEN_ONE_A, 5},
};

static void cg_ask_cpu(uint64_t *words) {
  uint32_t top[4], basic[4], extended[4], seven[4] = {0}, seven_one[4] = {0};
  cg_cpuid(top, 0, 0);
  cg_cpuid(basic, 1, 0);
  cg_cpuid(extended, 0x80000001u, 0);
  if (top[0] >= 7) cg_cpuid(seven, 7, 0);
  if (seven[0] >= 1) cg_cpuid(seven_one, 7, 1);
  // Wide registers count only if the system saves them. Code that uses any also needs the bit cleared here.
  uint32_t saved = basic[2] >> 27 & 1 ? cg_saved_registers() : 0;
  if ((saved & 0x6) != 0x6) basic[2] &= ~(1u << 28);
  if ((saved & 0xe0) != 0xe0) seven[1] &= ~(1u << 16);
  if ((saved & 0x60000) != 0x60000) seven[3] &= ~(1u << 24);
  const uint32_t found[] = {basic[2], extended[2], seven[1], seven[2], seven[3], seven_one[0]};
  for (int i = 0; i < CG_CPU_WORDS; i++) words[i] = found[i];
}

// Rounding to nearest, with no traps.
#define CG_FLOAT_MODE (CG_KEEPS_DENORMALS ? 0x1f80 : 0x9fc0)
#define cg_float_mode() (uint64_t) _mm_getcsr()
#define cg_set_float_mode(mode) _mm_setcsr((unsigned)(mode))

#elif defined(__aarch64__)

#define cg_relax() __asm__ volatile("yield")
#define cg_may_use_tiles() false

enum { CG_CPU_WORDS = 2 };
static const struct cg_feature cg_features[] = {
  {"lse", 0, 8},  {"fullfp16", 0, 10}, {"dotprod", 0, 20}, {"sve", 0, 22},
  {"fp16fml", 0, 23}, {"sve2", 1, 1},  {"i8mm", 1, 13},    {"bf16", 1, 14},
};

#ifdef __APPLE__
#include <sys/sysctl.h>
static uint64_t cg_bit_if(const char *name, int bit) {
  int present = 0;
  size_t bytes = sizeof present;
  return (uint64_t)(sysctlbyname(name, &present, &bytes, NULL, 0) == 0 && present) << bit;
}

static void cg_ask_cpu(uint64_t *words) {
  words[0] = cg_bit_if("hw.optional.arm.FEAT_LSE", 8) | cg_bit_if("hw.optional.arm.FEAT_FP16", 10) |
             cg_bit_if("hw.optional.arm.FEAT_DotProd", 20) | cg_bit_if("hw.optional.arm.FEAT_FHM", 23);
  words[1] = cg_bit_if("hw.optional.arm.FEAT_I8MM", 13) | cg_bit_if("hw.optional.arm.FEAT_BF16", 14);
}
#else
#include <sys/auxv.h>
static void cg_ask_cpu(uint64_t *words) {
  words[0] = getauxval(AT_HWCAP);
  words[1] = getauxval(AT_HWCAP2);
}
#endif

#define CG_FLOAT_MODE (CG_KEEPS_DENORMALS ? 0 : 1 << 24)

static uint64_t cg_float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}

static void cg_set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }

#else
#error "this library's objects are for x86-64 or aarch64"
#endif

static bool cg_has(const uint64_t *words, const char *name, size_t length) {
  for (size_t i = 0; i < sizeof cg_features / sizeof *cg_features; i++) {
    struct cg_feature feature = cg_features[i];
    if (strlen(feature.name) != length || memcmp(feature.name, name, length)) continue;
    return words[feature.word] >> feature.bit & 1 && (strcmp(feature.name, "amx-tile") || cg_may_use_tiles());
  }
  return false;
}

// The first that this CPU can run, or NULL.
static const struct cg_variant *cg_best_variant(void) {
  uint64_t words[CG_CPU_WORDS];
  cg_ask_cpu(words);
  for (int i = 0; i < CG_VARIANT_COUNT; i++) {
    const char *rest = cg_variants[i].features;
    while (*rest && cg_has(words, rest, strcspn(rest, " "))) {
      rest += strcspn(rest, " ");
      rest += *rest == ' ';
    }
    if (!*rest) return &cg_variants[i];
  }
  return NULL;
}
