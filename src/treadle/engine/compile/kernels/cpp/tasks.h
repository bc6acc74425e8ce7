// Shares work out among torch's OpenMP threads.
#pragma once

#include <omp.h>

#include <atomic>
#include <vector>

#include "vectors.h"

// Calls work(task, thread) for each task. A thread takes a run of neighbouring tasks and then helps the others,
// since cores seldom keep one pace. So that results repeat, what a task writes must not depend on its thread.
template <class Work>
void share(Index tasks, Index threads, Work work) {
  struct alignas(LINE) Cursor {
    std::atomic<Index> next;
  };
  std::vector<Cursor> cursors(threads);
  for (Index owner = 0; owner < threads; owner++) cursors[owner].next = tasks * owner / threads;
#pragma omp parallel num_threads(threads) if (tasks > 1)
  {
    const Index thread = omp_get_thread_num();
    for (Index turn = 0; turn < threads; turn++) {
      const Index owner = (thread + turn) % threads, end = tasks * (owner + 1) / threads;
      for (Index task; (task = cursors[owner].next++) < end;) work(task, thread);
    }
  }
}

// Some rows of some images.
struct Band {
  Index image, images, row, rows;
};

// Cuts a batch into bands of about `wanted` pixels: several whole images, or a part of one.
class Bands {
 public:
  Bands(Index images, Index height, Index width, Index wanted)
      : images_(images),
        height_(height),
        cuts_(ceil_div(height, std::max<Index>(wanted / width, 1))),
        groups_(ceil_div(images, std::max<Index>(wanted / (height * width), 1))) {}

  Index count() const { return groups_ * cuts_; }
  Index most_images() const { return ceil_div(images_, groups_); }
  Index most_rows() const { return ceil_div(height_, cuts_); }

  Band operator[](Index index) const {
    const Index group = index / cuts_, cut = index % cuts_;
    const Index image = images_ * group / groups_, row = height_ * cut / cuts_;
    return {image, images_ * (group + 1) / groups_ - image, row, height_ * (cut + 1) / cuts_ - row};
  }

 private:
  Index images_, height_, cuts_, groups_;
};

// The memory that the next band needs. The inner loops fetch a few bytes of it in each turn, which hides its latency.
class Ahead {
 public:
  struct Stream {
    const char* at;
    Index step;
  };

  void add(const void* begin, const void* end) {
    ranges_[count_++] = {(const char*)begin, (const char*)end};
    bytes_ += (const char*)end - (const char*)begin;
  }

  void spread_over(Index turns) { step_ = std::min(ceil_div(bytes_, std::max<Index>(turns, 1)), LINE); }

  Stream take(Index turns) {
    while (current_ < count_ && ranges_[current_].at >= ranges_[current_].end) current_++;
    if (current_ == count_) return {(const char*)this, 0};
    const Stream stream{ranges_[current_].at, step_};
    ranges_[current_].at += turns * step_;
    return stream;
  }

 private:
  struct {
    const char *at, *end;
  } ranges_[4];
  Index count_ = 0, current_ = 0, bytes_ = 0, step_ = 0;
};

inline void fetch(Ahead::Stream& stream) {
  _mm_prefetch(stream.at, _MM_HINT_T1);
  stream.at += stream.step;
}
