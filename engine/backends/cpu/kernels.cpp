// The two operations that limit a CPU's speed: the linear layers and attention. For a few tokens at a time, both read
// memory once and in order. They are written with the compiler's vector types, so that -march=native picks the
// instructions.
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

#include "thread_pool.h"

namespace {

// The kernels for a few tokens run on this pool. Prefill's loops are long enough for OpenMP, which torch uses too.
// It is never destroyed, since its threads never end.
ThreadPool& pool = *new ThreadPool;
constexpr int64_t kTasksPerThread = 4;  // Enough for the others to make up for a thread that comes late.

int64_t divide_up(int64_t total, int64_t size) { return (total + size - 1) / size; }

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

template <typename Vector = Floats>
inline Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

inline void store(float* to, Floats vector) { std::memcpy(to, &vector, sizeof vector); }

inline float sum(Floats vector) {
  using Four = float __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  std::memcpy(parts, &vector, sizeof vector);
  for (int i = 1; i < kLanes / 4; i++) parts[0] += parts[i];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

// e^x for x <= 0, to about one ulp: 2^n times the Taylor series of the remainder.
inline Floats exponential(Floats x) {
  const Floats clamped = x < -87.0f ? Floats{} - 87.0f : x;
  const Ints n = __builtin_convertvector(clamped * 1.44269504f - 0.5f, Ints);
  const Floats whole = __builtin_convertvector(n, Floats);
  const Floats rest = clamped - whole * 0.693359375f + whole * 2.12194440e-4f;
  Floats series = Floats{} + 1.0f / 5040;
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * rest + term;
  return x < -87.0f ? Floats{} : series * (Floats)((n + 127) << 23);
}

// The two formats of weights. A vector is loaded as 32-bit words, each of which packs several weights, and `unpack`
// widens the weight at one place in every word.
struct BFloat16 {
  using Stored = uint16_t;
  static constexpr int kPerWord = 2;
  // A bfloat16 is the top half of a float.
  static Floats unpack(Words words, int place) { return (Floats)(place == 0 ? words << 16 : words & 0xffff0000u); }
  static float widen(Stored weight) {
    const uint32_t bits = uint32_t{weight} << 16;
    return load<float>(&bits);
  }
};

struct Int8 {
  using Stored = int8_t;
  static constexpr int kPerWord = 4;
  static Floats unpack(Words words, int place) {
    return __builtin_convertvector((Ints)(words << (24 - 8 * place)) >> 24, Floats);
  }
  static float widen(Stored weight) { return weight; }
};

// A block is the weights in one vector. `x` comes with each block's values sorted by their place in a word, to match.
template <typename Format, int Rows, int Tokens>
inline void dot_tile(const float* x, const typename Format::Stored* weight, float* out, int64_t inputs, int64_t outputs) {
  constexpr int kBlock = Format::kPerWord * kLanes, kPerCacheLine = 64 / sizeof *weight;
  // With a single sum, each multiply-add would wait for the last, and int8 would not keep up with memory.
  constexpr int kChains = Rows * Tokens == 1 ? Format::kPerWord : 1;
  Floats sums[Rows][Tokens][kChains] = {};
  const auto* const ahead = weight + (Rows == 1 ? 32 * kPerCacheLine : 2 * Rows * inputs);  // Where prefetching starts.
  const int64_t whole = inputs / kBlock * kBlock;
  for (int64_t i = 0; i < whole; i += kBlock) {
    __builtin_prefetch(ahead + i * Rows);
    if (Rows * kBlock > kPerCacheLine) __builtin_prefetch(ahead + i * Rows + kPerCacheLine);
#pragma GCC unroll 8
    for (int row = 0; row < Rows; row++) {
      const Words words = load<Words>(weight + row * inputs + i);
#pragma GCC unroll 4
      for (int place = 0; place < Format::kPerWord; place++) {
        const Floats weights = Format::unpack(words, place);
#pragma GCC unroll 8
        for (int token = 0; token < Tokens; token++)
          sums[row][token][place % kChains] += weights * load(x + token * inputs + i + place * kLanes);
      }
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < Rows; row++)
#pragma GCC unroll 8
    for (int token = 0; token < Tokens; token++) {
      for (int chain = 1; chain < kChains; chain++) sums[row][token][0] += sums[row][token][chain];
      out[token * outputs + row] = sum(sums[row][token][0]);
    }
  for (int64_t i = whole; i < inputs; i++)
    for (int row = 0; row < Rows; row++) {
      const float value = Format::widen(weight[row * inputs + i]);
      for (int token = 0; token < Tokens; token++) out[token * outputs + row] += value * x[token * inputs + i];
    }
}

template <typename Format, int Rows>
inline void dot_rows(const float* x, const typename Format::Stored* weight, float* out, int64_t tokens, int64_t inputs,
                     int64_t outputs) {
  for (; tokens >= 3; tokens -= 3, x += 3 * inputs, out += 3 * outputs)
    dot_tile<Format, Rows, 3>(x, weight, out, inputs, outputs);
  if (tokens == 2) dot_tile<Format, Rows, 2>(x, weight, out, inputs, outputs);
  if (tokens == 1) dot_tile<Format, Rows, 1>(x, weight, out, inputs, outputs);
}

// With many tokens, arithmetic outweighs memory. A panel of tokens lies along the lanes, and each weight is spread
// across them, so that no sum has to be gathered from a vector.
constexpr int kPanel = 2 * kLanes, kPanelRows = 6, kPanelsAtOnce = 64 / kPanel, kManyTokens = 12;

inline void panel_tile(const float* panel, const float* rows, int64_t inputs, float (&tile)[kPanelRows][kPanel]) {
  Floats sums[kPanelRows][2] = {};
  for (int64_t i = 0; i < inputs; i++) {
    const Floats low = load(panel + i * kPanel), high = load(panel + i * kPanel + kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < kPanelRows; row++) {
      sums[row][0] += rows[row * inputs + i] * low;
      sums[row][1] += rows[row * inputs + i] * high;
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < kPanelRows; row++) store(tile[row], sums[row][0]), store(tile[row] + kLanes, sums[row][1]);
}

template <typename Format>
void linear_by_panels(const float* x, const typename Format::Stored* weight, float* out, int64_t tokens, int64_t inputs,
                      int64_t outputs) {
  const int64_t count = divide_up(tokens, kPanel);
  const std::unique_ptr<Floats[]> aligned(new Floats[2 * count * inputs]);
  float* const panels = reinterpret_cast<float*>(aligned.get());
#pragma omp parallel
  {
#pragma omp for schedule(static)
    for (int64_t panel = 0; panel < count; panel++)
      for (int64_t lane = 0, token = panel * kPanel; lane < kPanel; lane++, token++)
        for (int64_t i = 0; i < inputs; i++)
          panels[(panel * inputs + i) * kPanel + lane] = token < tokens ? x[token * inputs + i] : 0;
    std::vector<float> rows(kPanelRows * inputs);
    for (int64_t first = 0; first < count; first += kPanelsAtOnce)  // As many as the second-level cache holds.
#pragma omp for schedule(dynamic, 8) nowait
      for (int64_t row = 0; row < outputs; row += kPanelRows) {
        const int64_t height = std::min<int64_t>(kPanelRows, outputs - row);
        for (int64_t i = 0; i < height * inputs; i++) rows[i] = Format::widen(weight[row * inputs + i]);
        for (int64_t panel = first; panel < std::min(count, first + kPanelsAtOnce); panel++) {
          float tile[kPanelRows][kPanel];
          panel_tile(panels + panel * inputs * kPanel, rows.data(), inputs, tile);
          for (int64_t lane = 0, token = panel * kPanel; lane < kPanel && token < tokens; lane++, token++)
            for (int64_t i = 0; i < height; i++) out[token * outputs + row + i] = tile[i][lane];
        }
      }
  }
}

// out[tokens, outputs] = x[tokens, inputs] @ weight[outputs, inputs]^T, with float32 sums.
template <typename Format>
void linear(const float* x, const typename Format::Stored* weight, float* out, int64_t tokens, int64_t inputs,
            int64_t outputs) {
  if (tokens >= kManyTokens) return linear_by_panels<Format>(x, weight, out, tokens, inputs, outputs);
  constexpr int kBlock = Format::kPerWord * kLanes, kRows = 4;
  std::vector<float> sorted(x, x + tokens * inputs);
  for (int64_t token = 0; token < tokens; token++)
    for (int64_t i = token * inputs; i + kBlock <= (token + 1) * inputs; i += kBlock)
      for (int lane = 0; lane < kLanes; lane++)
        for (int place = 0; place < Format::kPerWord; place++)
          sorted[i + place * kLanes + lane] = x[i + Format::kPerWord * lane + place];
  const int64_t threads = omp_get_max_threads(), tasks = threads * kTasksPerThread;
  const int64_t rows_per_task = divide_up(outputs, tasks * kRows) * kRows;
  pool.run(threads, tasks, [&](int64_t task) {
    int64_t row = task * rows_per_task;
    const int64_t end = std::min(outputs, row + rows_per_task);
    // One token waits only for memory, which is fastest when it is read strictly in order, so one row at a time.
    for (; tokens > 1 && row + kRows <= end; row += kRows)
      dot_rows<Format, kRows>(sorted.data(), weight + row * inputs, out + row, tokens, inputs, outputs);
    for (; row < end; row++)
      dot_rows<Format, 1>(sorted.data(), weight + row * inputs, out + row, tokens, inputs, outputs);
  });
}

// One query's softmax over a stretch of the cache, kept so that stretches can be merged.
struct Partial {
  float top = -INFINITY, total = 0;
};

constexpr int kStretch = 64;

inline void attend(const float* query, const float* keys, const float* values, const bool* allowed, int count,
                   int64_t size, float scale, Partial& partial, float* out) {
  alignas(64) float scores[kStretch];
  float top = partial.top;
  for (int place = 0; place < kStretch; place++) {
    scores[place] = -INFINITY;
    if (place >= count || !allowed[place]) continue;
    Floats products = {};
    for (int64_t i = 0; i < size; i += kLanes) products += load(query + i) * load(keys + place * size + i);
    top = std::max(top, scores[place] = sum(products) * scale);
  }
  if (top == -INFINITY) return;
  Floats totals = {};
  for (int place = 0; place < kStretch; place += kLanes) {
    const Floats weights = exponential(load(scores + place) - top);
    store(scores + place, weights);
    totals += weights;
  }
  const float rescale = std::exp(partial.top - top);
  partial = {top, partial.total * rescale + sum(totals)};
  int64_t i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes) {
    Floats sums[4];
    for (int j = 0; j < 4; j++) sums[j] = load(out + i + j * kLanes) * rescale;
    for (int place = 0; place < count; place++)
      for (int j = 0; j < 4; j++) sums[j] += scores[place] * load(values + place * size + i + j * kLanes);
    for (int j = 0; j < 4; j++) store(out + i + j * kLanes, sums[j]);
  }
  for (; i < size; i += kLanes) {
    Floats sums = load(out + i) * rescale;
    for (int place = 0; place < count; place++) sums += scores[place] * load(values + place * size + i);
    store(out + i, sums);
  }
}

}  // namespace

extern "C" {

void linear_bfloat16(const float* x, const uint16_t* weight, float* out, int64_t tokens, int64_t inputs, int64_t outputs) {
  linear<BFloat16>(x, weight, out, tokens, inputs, outputs);
}

void linear_int8(const float* x, const int8_t* weight, float* out, int64_t tokens, int64_t inputs, int64_t outputs) {
  linear<Int8>(x, weight, out, tokens, inputs, outputs);
}

// queries and out: [tokens, heads, size], with size a multiple of 16. keys and values: [kv_heads, span, size], their
// heads `head_stride` floats apart. allowed: [tokens, span]. Positions that no token may see are never read.
void attention(const float* queries, const float* keys, const float* values, const bool* allowed, float* out,
               int64_t tokens, int64_t heads, int64_t kv_heads, int64_t span, int64_t size, int64_t head_stride,
               float scale) {
  int64_t first = span, end = 0;
  for (const bool* row = allowed; row < allowed + tokens * span; row += span) {
    const bool* seen = static_cast<const bool*>(std::memchr(row, true, span));
    if (!seen) continue;
    first = std::min(first, seen - row);
    for (; seen; seen = static_cast<const bool*>(std::memchr(seen, true, row + span - seen))) {
      const void* gap = std::memchr(seen, false, row + span - seen);
      seen = gap ? static_cast<const bool*>(gap) : row + span;
      end = std::max(end, seen - row);
    }
  }
  // Each KV head's positions are cut into `parts`, whose softmaxes are merged below. The cuts are fixed, so the result
  // does not depend on which thread ran which part.
  const int64_t threads = omp_get_max_threads(), count = tokens * heads, group = heads / kv_heads;
  const int64_t stretches = divide_up(std::max<int64_t>(end - first, 0), kStretch);
  const int64_t parts = std::min(stretches, divide_up(threads * kTasksPerThread, kv_heads));
  std::vector<Partial> partials(parts * count);
  std::vector<float> sums(parts * count * size);
  pool.run(threads, kv_heads * parts, [&](int64_t task) {
    const int64_t kv_head = task / parts, part = task % parts;
    for (int64_t stretch = stretches * part / parts; stretch < stretches * (part + 1) / parts; stretch++) {
      const int64_t start = first + stretch * kStretch, offset = kv_head * head_stride + start * size;
      for (int64_t token = 0; token < tokens; token++)
        for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++) {
          const int64_t query = token * heads + head, slot = part * count + query;
          attend(queries + query * size, keys + offset, values + offset, allowed + token * span + start,
                 std::min<int64_t>(kStretch, end - start), size, scale, partials[slot], &sums[slot * size]);
        }
    }
  });
  std::fill(out, out + count * size, 0.0f);
  for (int64_t query = 0; query < count; query++) {
    float top = -INFINITY, total = 0;
    for (int64_t slot = query; slot < parts * count; slot += count) top = std::max(top, partials[slot].top);
    for (int64_t slot = query; slot < parts * count; slot += count)
      total += partials[slot].total * std::exp(partials[slot].top - top);
    for (int64_t slot = query; slot < parts * count; slot += count) {
      const float share = std::exp(partials[slot].top - top) / total;
      for (int64_t i = 0; i < size; i++) out[query * size + i] += share * sums[slot * size + i];
    }
  }
}

}  // extern "C"
