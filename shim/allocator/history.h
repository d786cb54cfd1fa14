// `torch.cuda.memory._record_memory_history` and `_snapshot`, for the pool's blocks.
//
// The pool appears as expandable segments. Its pages belong to no stream, so every segment is shown
// on stream 0; the events of a block carry its real stream.
#pragma once

#include <deque>
#include <map>
#include <unordered_map>

#include "gpus.h"

namespace vramp {

class History {
 public:
  inline static thread_local std::vector<std::string> compile_contexts;
  inline static thread_local std::string user_metadata;

  explicit History(Gpus& gpus) : gpus_(gpus) {}

  // Whether operations must go through `allocate` and `free` below.
  bool is_listening() const { return listening_.load(std::memory_order_relaxed); }

  bool is_recording() {
    std::lock_guard lock(mutex_);
    return recording_;
  }

  void configure(bool enabled, CreateContextFn gather, size_t most_entries, RecordContext when,
                 bool clear, std::vector<TraceEntry::Action> skipped) {
    std::lock_guard lock(mutex_);
    recording_ = enabled;
    gather_ = gather;
    when_ = enabled ? when : RecordContext::NEVER;
    most_entries_ = std::max<size_t>(most_entries, 1);
    skipped_ = std::move(skipped);
    if (!enabled || clear) entries_.clear();
    update_listening();
  }

  void add_tracker(AllocatorTraceTracker tracker) {
    std::lock_guard lock(mutex_);
    trackers_.push_back(std::move(tracker));
    update_listening();
  }

  VrampStatus allocate(Source source, Gpu& gpu, size_t bytes, cudaStream_t stream,
                       VrampBlock& block) {
    Context context = gather(RecordContext::STATE);
    std::lock_guard lock(mutex_);
    check(vramp_set_journal(gpu.handle, listening_));
    VrampStatus status = source(gpu.handle, bytes, number(stream), &block);
    add_notes(gpu, context);
    if (status == VrampStatus::Ok) {
      if (context) stacks_[block.address] = {block.size, context};
      add(TraceEntry::ALLOC, gpu, block, context);
    }
    return status;
  }

  VrampStatus free(Gpu& gpu, void* address, VrampBlock& block) {
    Context context = gather(RecordContext::ALL);
    std::lock_guard lock(mutex_);
    check(vramp_set_journal(gpu.handle, listening_));
    VrampStatus status = vramp_free(gpu.handle, number(address), &block);
    if (status == VrampStatus::Ok) {
      add(TraceEntry::FREE_REQUESTED, gpu, block, context ? context : stack_of(block.address));
    }
    add_notes(gpu, context);
    return status;
  }

  VrampStatus empty_cache(Gpu& gpu, bool after_trial) {
    Context context = gather(RecordContext::ALL);
    std::lock_guard lock(mutex_);
    check(vramp_set_journal(gpu.handle, listening_));
    VrampStatus status = vramp_empty_cache(gpu.handle, after_trial);
    add_notes(gpu, context);
    return status;
  }

  // For an out-of-memory event, PyTorch puts the free bytes in place of the address.
  void add_event(TraceEntry::Action action, Gpu& gpu, const VrampBlock& block) {
    Context context = gather(RecordContext::STATE);
    std::lock_guard lock(mutex_);
    add(action, gpu, block, context);
  }

  // The stack that allocated the block in which this address lies.
  Context find_stack(const void* address) {
    std::lock_guard lock(mutex_);
    auto after = stacks_.upper_bound(number(address));
    if (after == stacks_.begin()) return nullptr;
    const auto& [start, stack] = *std::prev(after);
    return number(address) - start < stack.size ? stack.context : nullptr;
  }

  void add_to(SnapshotInfo& snapshot, Gpu& gpu, bool with_segments, bool with_entries) {
    std::lock_guard lock(mutex_);
    add_notes(gpu, nullptr);
    if (with_segments) {
      visit(vramp_layout, gpu.handle, [&](VrampItem item, const VrampBlock& block) {
        add_to_segments(snapshot.segments, gpu, item, block);
      });
    }
    if (!with_entries) return;
    auto& traces = snapshot.device_traces;
    traces.resize(std::max<size_t>(traces.size(), gpu.index + 1));
    auto& trace = traces[gpu.index];
    auto to_nanoseconds = clock_.makeConverter();
    for (TraceEntry entry : entries_[gpu.index]) {
      entry.time_.t_ = to_nanoseconds(entry.time_.approx_t_) / 1000;
      trace.push_back(std::move(entry));
    }
    // Each allocator's events must keep their order, even where the clock stepped back.
    auto ours = trace.end() - entries_[gpu.index].size();
    for (auto entry = ours; entry != trace.end(); ++entry) {
      if (entry != ours) entry->time_.t_ = std::max(entry->time_.t_, std::prev(entry)->time_.t_);
    }
    std::inplace_merge(trace.begin(), ours, trace.end(),
                       [](const auto& a, const auto& b) { return a.time_.t_ < b.time_.t_; });
    if (trace.size() > most_entries_) trace.erase(trace.begin(), trace.end() - most_entries_);
  }

 private:
  struct Stack {
    uint64_t size;
    Context context;
  };

  // This takes the GIL, so no lock may be held.
  Context gather(RecordContext level) { return when_.load() >= level ? gather_.load()() : nullptr; }

  Context stack_of(uint64_t address) const {
    auto stack = stacks_.find(address);
    return stack == stacks_.end() ? nullptr : stack->second.context;
  }

  // Blocks keep their stacks after recording stops, as PyTorch's do, so it lasts until they go.
  void update_listening() {
    bool listening = recording_ || !trackers_.empty() || !stacks_.empty();
    if (listening_.exchange(listening) && !listening) {
      for (Gpu& gpu : gpus_) {
        if (gpu.handle_if_open()) check(vramp_set_journal(gpu.handle, false));
      }
    }
  }

  void add_notes(Gpu& gpu, const Context& context) {
    visit(vramp_take_notes, gpu.handle, [&](VrampItem item, VrampBlock block) {
      if (item == VrampItem::Reusable) {
        add(TraceEntry::FREE_COMPLETED, gpu, block, context ? context : stack_of(block.address));
        stacks_.erase(block.address);
      } else {
        block.requested = block.size;
        bool backed = item == VrampItem::Backed;
        add(backed ? TraceEntry::SEGMENT_MAP : TraceEntry::SEGMENT_UNMAP, gpu, block, context);
      }
    });
    update_listening();
  }

  void add(TraceEntry::Action action, Gpu& gpu, const VrampBlock& block, const Context& context) {
    TraceEntry entry(action, gpu.index, block.address, block.requested,
                     pointer<cudaStream_t>(block.stream), MempoolId_t{0, 0},
                     c10::getApproximateTime(),
                     when_.load() >= RecordContext::ALLOC ? context : nullptr,
                     compile_contexts.empty() ? "N/A" : compile_contexts.back());
#if VRAMP_HAS_USER_METADATA
    entry.user_metadata_ = user_metadata;
#endif
    for (const auto& tracker : trackers_) tracker(entry);
    if (!recording_ || std::count(skipped_.begin(), skipped_.end(), action)) return;
    auto& entries = entries_[gpu.index];
    entries.push_back(std::move(entry));
    while (entries.size() > most_entries_) entries.pop_front();
  }

  void add_to_segments(std::vector<SegmentInfo>& segments, Gpu& gpu, VrampItem item,
                       const VrampBlock& block) const {
    if (item == VrampItem::SmallSegment || item == VrampItem::LargeSegment) {
      SegmentInfo& segment = segments.emplace_back();
      segment.device = gpu.index;
      segment.address = block.address;
      segment.total_size = block.size;
      segment.is_large = item == VrampItem::LargeSegment;
      segment.is_expandable = true;
      return;
    }
    SegmentInfo& segment = segments.back();
    BlockInfo& info = segment.blocks.emplace_back();
    info.size = block.size;
    info.requested_size = block.requested;
    info.allocated = item == VrampItem::Allocated;
    info.active = item != VrampItem::Free;
    info.context_when_allocated = info.active ? stack_of(block.address) : nullptr;
    segment.requested_size += block.requested;
    segment.allocated_size += info.allocated ? block.size : 0;
    segment.active_size += info.active ? block.size : 0;
  }

  Gpus& gpus_;
  std::atomic<bool> listening_{false};
  std::atomic<CreateContextFn> gather_{nullptr};
  std::atomic<RecordContext> when_{RecordContext::NEVER};
  // Held across each operation on a pool, so that events are stored in the order they happened.
  // Dropping a stack under it is safe: PyTorch defers the part that needs the GIL.
  std::mutex mutex_;
  bool recording_ = false;
  size_t most_entries_ = 1;
  std::vector<TraceEntry::Action> skipped_;
  std::vector<AllocatorTraceTracker> trackers_;
  std::unordered_map<DeviceIndex, std::deque<TraceEntry>> entries_;
  std::map<uint64_t, Stack> stacks_;
  c10::ApproximateClockToUnixTimeConverter clock_;
};

}  // namespace vramp
