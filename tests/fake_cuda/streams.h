// Streams and events. Work happens as late as it may: when something waits for it, or when it has
// been polled often enough. So a missing wait delivers wrong bytes every time, and not now and then.
// Work that conflicts with unfinished work on another stream, and has not waited for it, aborts.
//
//   FAKE_CUDA_POLLS  how many queries of an event or a stream are told "not ready", 2 by default
//
// Callers hold the driver's one lock.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "gpus.h"

namespace fake {

[[noreturn]] inline void die(const char* reason) {
  fprintf(stderr, "simulated driver: %s\n", reason);
  abort();
}

struct Range {
  uintptr_t start = 0;
  size_t bytes = 0;

  bool overlaps(Range other) const {
    return std::max(start, other.start) < std::min(start + bytes, other.start + other.bytes);
  }
};

struct Stream;
// A point in the work: for each stream, how many of its items come before it.
using Point = std::map<Stream*, uint64_t>;

struct Work {
  std::function<void()> run;
  Range to, from;
  // Once submitted, all that it waits for, directly or not.
  Point after;
  // Its source may be overwritten meanwhile, as long as nobody then uses the result.
  bool is_expendable = false;

  void spoil() {
    if (run) run = [to = to] { memset(reinterpret_cast<void*>(to.start), 0xa5, to.bytes); };
    from = {};
  }

  bool conflicts_with(const Work& other) const {
    return to.overlaps(other.to) || to.overlaps(other.from) || from.overlaps(other.to);
  }
};

struct Stream {
  int device = 0;
  // Whether it takes turns with the default stream.
  bool blocking = false;
  bool is_default = false;
  bool destroyed = false;
  // Its work still runs, since there are no graphs.
  bool is_captured = false;
  // The item with this index never finishes, like a collective whose peer has not come.
  uint64_t stuck_at = UINT64_MAX;
  int polls = 0;
  // Counts of items. One that has run is not finished until the host has waited for it.
  uint64_t ran = 0, finished = 0;
  std::deque<Work> queued;
  // How much later than the true time its events say that they were reached.
  std::chrono::nanoseconds lag{};

  uint64_t submitted() const { return finished + queued.size(); }
  Work& item(uint64_t index) { return queued[index - finished]; }
};

struct Event {
  using Time = std::chrono::steady_clock::time_point;

  bool timed = false;
  int polls = 0;
  Point point;
  // Null until it is recorded. Queued work shares it, since the event may be destroyed first.
  std::shared_ptr<Time> time;
};

class Queues {
 public:
  uintptr_t create_stream(int device, bool blocking) {
    // PyTorch tells an external stream from its own by the low bits, which a real one has clear.
    last_handle_ = (last_handle_ | 15) + 1;
    streams_[{last_handle_, 0}] = {device, blocking};
    return last_handle_;
  }

  // Handles 0 and 1 name the default stream of `device`, and 2 the thread's. Any other number that
  // a test makes up is a stream too.
  Stream& stream(const void* pointer, int device) {
    auto handle = std::max<uintptr_t>(reinterpret_cast<uintptr_t>(pointer), 1);
    std::pair key(handle, handle <= 2 ? device : 0);
    Stream& found = streams_.try_emplace(key, Stream{device, handle <= 2, handle == 1}).first->second;
    if (found.destroyed) die("a call names a stream that was destroyed");
    return found;
  }

  uintptr_t create_event(bool timed) {
    events_[++last_handle_].timed = timed;
    return last_handle_;
  }

  Event& event(const void* handle) {
    auto found = events_.find(reinterpret_cast<uintptr_t>(handle));
    if (found == events_.end()) die("a call names an event that does not exist");
    return found->second;
  }

  void destroy_event(const void* handle) {
    event(handle);
    events_.erase(reinterpret_cast<uintptr_t>(handle));
  }

  // Everything that the stream's next item has to wait for.
  Point end_of(Stream& stream) {
    Point point = barriers_[stream.device];
    for (Stream* other : busy_) {
      bool take_turns = other->device == stream.device && other->blocking && stream.blocking &&
                        (other->is_default || stream.is_default);
      if (other == &stream || take_turns) point[other] = other->submitted();
    }
    return point;
  }

  Point end_of_device(int device) {
    Point point = barriers_[device];
    for (Stream* stream : busy_) {
      if (stream->device == device) point[stream] = stream->submitted();
    }
    return point;
  }

  void submit(Stream& stream, Work work) {
    join(work.after, end_of(stream));
    for (auto [other, count] : Point(work.after)) {
      if (count > other->finished) join(work.after, other->item(count - 1).after);
    }
    for (Stream* other : busy_) {
      uint64_t first = std::max(work.after[other], other->finished);
      for (uint64_t index = first; index < other->submitted(); ++index) {
        Work& earlier = other->item(index);
        if (earlier.is_expendable && work.to.overlaps(earlier.from)) earlier.spoil();
        if (work.conflicts_with(earlier)) die("two streams race on the same memory");
      }
    }
    std::erase_if(work.after, [](auto entry) { return entry.second <= entry.first->finished; });
    stream.queued.push_back(std::move(work));
    busy_.insert(&stream);
  }

  void wait(Stream& stream, const Point& point) {
    if (!is_reached(point)) submit(stream, {.after = point});
  }

  // All later work of the device waits, even on streams that don't exist yet.
  void wait_everywhere(int device, const Point& point) { join(barriers_[device], point); }

  void record(Event& event, Stream& stream) {
    if (stream.is_captured) die("an event was recorded in a capture");
    record(event, end_of(stream));
    auto stamp = [time = event.time, lag = stream.lag] { *time = std::chrono::steady_clock::now() + lag; };
    stamp();
    if (event.timed && !is_reached(event.point)) {
      submit(stream, {stamp});
      event.point = end_of(stream);
    }
  }

  void record(Event& event, Point point) {
    auto now = std::make_shared<Event::Time>(std::chrono::steady_clock::now());
    event = {event.timed, 0, std::move(point), now};
  }

  // Has the effects of the work up to `point`, without telling the host that it is done.
  void run(const Point& point) {
    for (auto [stream, count] : point) {
      for (; stream->ran < count; ++stream->ran) {
        Work& next = stream->item(stream->ran);
        run(next.after);
        if (next.run) std::exchange(next.run, nullptr)();
      }
    }
  }

  void reach(const Point& point) {
    if (is_stuck(point)) die("the host waits for work that will never finish");
    run(point);
    for (auto [stream, count] : point) {
      for (; stream->finished < count; ++stream->finished, stream->queued.pop_front()) {
        reach(stream->queued.front().after);
      }
      if (stream->queued.empty()) busy_.erase(stream);
    }
  }

  bool poll(const Point& point, int& polls) {
    if (is_stuck(point)) return false;
    if (!is_reached(point) && polls++ < setting("FAKE_CUDA_POLLS", 2)) return false;
    reach(point);
    polls = 0;
    return true;
  }

  bool is_in_use(Range range) const {
    for (const Stream* stream : busy_) {
      for (const Work& work : stream->queued) {
        if (work.to.overlaps(range) || work.from.overlaps(range)) return true;
      }
    }
    return false;
  }

 private:
  // Above the numbers that tests make up.
  uintptr_t last_handle_ = 1ul << 32;
  // By handle, and for the default streams by device. Entries stay, since points refer to them.
  std::map<std::pair<uintptr_t, int>, Stream> streams_;
  std::map<uintptr_t, Event> events_;
  std::set<Stream*> busy_;
  std::map<int, Point> barriers_;

  static bool is_reached(const Point& point) {
    auto reached = [](auto entry) { return entry.first->finished >= entry.second; };
    return std::all_of(point.begin(), point.end(), reached);
  }

  static bool is_stuck(const Point& point) {
    auto is_beyond = [](auto entry) { return entry.second > entry.first->stuck_at; };
    return std::any_of(point.begin(), point.end(), [&](auto entry) {
      auto [stream, count] = entry;
      if (count <= stream->finished) return false;
      const Point& after = stream->item(count - 1).after;
      return is_beyond(entry) || std::any_of(after.begin(), after.end(), is_beyond);
    });
  }

  static void join(Point& point, const Point& other) {
    for (auto [stream, count] : other) point[stream] = std::max(point[stream], count);
  }
};

}  // namespace fake
