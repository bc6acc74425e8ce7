// Divides work among torch's OpenMP threads, and prefetches the next piece.
#pragma once

#include <omp.h>

#include <array>
#include <atomic>
#include <vector>

#include "simd.h"

// Calls work(task, thread) for each task. Each thread starts on its own range of tasks and then steals from the others,
// since cores differ in speed. For deterministic results, what a task writes must not depend on its thread.
template <class Work>
void parallel_for(Index tasks, Index threads, Work work) {
  struct alignas(LINE) Cursor {
    std::atomic<Index> next;
  };
  std::vector<Cursor> cursors(threads);
  for (Index owner = 0; owner < threads; owner++) cursors[owner].next = tasks * owner / threads;
#pragma omp parallel num_threads(threads) if (tasks > 1)
  {
    const Index thread = omp_get_thread_num();
    for (Index i = 0; i < threads; i++) {
      const Index owner = (thread + i) % threads, end = tasks * (owner + 1) / threads;
      for (Index task; (task = cursors[owner].next++) < end;) work(task, thread);
    }
  }
}

// A unit of work: `rows` rows from `row` on, in each of `images` images from `image` on.
struct Band {
  Index image, images, row, rows;
};

// Cuts a batch into bands of about `target` pixels: several whole images, or a part of one.
class Bands {
 public:
  Bands(Index images, Index height, Index width, Index target)
      : images_(images),
        height_(height),
        slices_(ceil_div(height, std::max<Index>(target / width, 1))),
        groups_(ceil_div(images, std::max<Index>(target / (height * width), 1))) {}

  Index count() const { return groups_ * slices_; }
  Index max_images() const { return ceil_div(images_, groups_); }
  Index max_rows() const { return ceil_div(height_, slices_); }

  Band operator[](Index index) const {
    const Index group = index / slices_, slice = index % slices_;
    const Index image = images_ * group / groups_, row = height_ * slice / slices_;
    return {image, images_ * (group + 1) / groups_ - image, row, height_ * (slice + 1) / slices_ - row};
  }

 private:
  Index images_, height_, slices_, groups_;
};

// Holds the address ranges that the next band reads. Each iteration of an inner loop prefetches a few bytes of them.
class Prefetcher {
 public:
  struct Stream {
    const char* at;
    Index step;
  };

  void add(const void* begin, const void* end) {
    ranges_[count_++] = {(const char*)begin, (const char*)end};
    bytes_ += (const char*)end - (const char*)begin;
  }

  void spread_over(Index iterations) { step_ = std::min(ceil_div(bytes_, std::max<Index>(iterations, 1)), LINE); }

  Stream take(Index iterations) {
    while (current_ < count_ && ranges_[current_].at >= ranges_[current_].end) current_++;
    if (current_ == count_) return {(const char*)this, 0};
    const Stream stream{ranges_[current_].at, step_};
    ranges_[current_].at += iterations * step_;
    return stream;
  }

 private:
  struct {
    const char *at, *end;
  } ranges_[4];
  Index count_ = 0, current_ = 0, bytes_ = 0, step_ = 0;
};

INLINE void prefetch_next(Prefetcher::Stream& stream) {
  __builtin_prefetch(stream.at, 0, 2);
  stream.at += stream.step;
}

// Prefetches a few ranges in equal steps, for work that has no long inner loop to hide a `Prefetcher::Stream` in.
class Lookahead {
 public:
  void add(const Value* data, Index begin, Index end) {
    for (Index i = 0; i < count_; i++)
      if (ranges_[i].at == (const char*)(data + begin)) return;
    if (data && begin < end) ranges_[count_++] = {(const char*)(data + begin), (const char*)(data + end), 0};
  }

  void spread_over(Index steps) {
    for (Index i = 0; i < count_; i++) ranges_[i].step = ceil_div(ranges_[i].end - ranges_[i].at, steps * LINE) * LINE;
  }

  INLINE void step() {
    for (Index i = 0; i < count_; i++) {
      const char *at = ranges_[i].at, *end = std::min(at + ranges_[i].step, ranges_[i].end);
      for (; at < end; at += LINE) __builtin_prefetch(at, 0, 2);
      ranges_[i].at = at;
    }
  }

 private:
  struct {
    const char *at, *end;
    Index step;
  } ranges_[5];
  Index count_ = 0;
};
