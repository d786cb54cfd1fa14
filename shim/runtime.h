// Generated from crates/runtime by its `header` test. Do not edit.

#pragma once

#include <cstddef>
#include <cstdint>

/// Statistics have a row for each of these: allocated blocks, allocated bytes, active blocks,
/// active bytes, requested bytes, held bytes, and the driver's allocations.
constexpr static const size_t VRAMP_MEASURES = 7;

/// The size of the handle by which another process opens a block.
constexpr static const size_t VRAMP_HANDLE_BYTES = 48;

/// How many of a thread's last allocations are taken to include a convolution's operands.
constexpr static const size_t VRAMP_RECENT_BLOCKS = 8;

/// After anything but `Ok`, `vramp_message` says what went wrong.
enum class VrampStatus {
  Ok,
  OutOfMemory,
  UnknownAddress,
  Failed,
};

/// What a visitor is being shown.
enum class VrampItem {
  Backed,
  Unbacked,
  Reusable,
  SmallSegment,
  LargeSegment,
  Allocated,
  Lent,
  Free,
};

/// One GPU's pool.
struct VrampPool;

/// Where a tensor's data is.
struct VrampTensor {
  /// Null unless its storage owns one of that pool's blocks.
  const VrampPool *pool;
  uint64_t storage;
  uint64_t address;
};

/// What paging needs from c10. None of these throws, takes a lock or the GIL, or calls the runtime.
struct VrampStorages {
  /// Takes the address of a live `TensorImpl`.
  VrampTensor (*describe)(uint64_t tensor);
  /// The address of the storage's block if exactly `holders` tensors refer to it, and else 0.
  uint64_t (*block_if_held_by)(uint64_t storage, uint32_t holders);
  /// Makes the storage own another block, without freeing the one that it has.
  void (*repoint)(uint64_t storage, uint64_t address);
  /// The calling thread's.
  uint64_t (*current_stream)(uint16_t gpu);
};

struct VrampBlock {
  uint64_t address;
  uint64_t size;
  uint64_t requested;
  uint64_t stream;
};

/// What PyTorch's allocator has on a GPU now. For each measure: small blocks, large ones.
struct VrampOutside {
  uint64_t current[VRAMP_MEASURES][2];
};

struct VrampGauge {
  uint64_t current;
  uint64_t peak;
  uint64_t added;
  uint64_t removed;
};

struct VrampStats {
  /// For each measure: all blocks, small ones, large ones. PyTorch's allocator is counted in.
  VrampGauge gauges[VRAMP_MEASURES][3];
  uint64_t pages_created;
  uint64_t pages_released;
  uint64_t pages_moved;
  uint64_t retries;
  uint64_t synchronizations;
  uint64_t failures;
  uint64_t capacity;
};

/// Called with no lock of the runtime held. It must not throw.
using VrampVisitor = void(*)(void *context, VrampItem item, const VrampBlock *block);

extern "C" {

/// The calling thread's last failure, or the text from `vramp_out_of_memory`.
const char *vramp_message();

/// Call once, before any pool is opened.
void vramp_set_storages(const VrampStorages *storages);

/// Opens a GPU's pool, and gives the ranges in which its blocks lie: the card's, and the host's if
/// the job may spill. Call it once for each GPU.
/// A null pool means that PyTorch's allocator must serve that GPU; the user has been told why.
VrampStatus vramp_open(uint16_t gpu, const VrampPool **pool, VrampBlock (*addresses)[2]);

VrampStatus vramp_allocate(const VrampPool *pool,
                           uint64_t bytes,
                           uint64_t stream,
                           VrampBlock *block);

/// The last resort, after `vramp_allocate` has run out. It runs out too unless the job may spill.
VrampStatus vramp_allocate_on_host(const VrampPool *pool,
                                   uint64_t bytes,
                                   uint64_t stream,
                                   VrampBlock *block);

/// In a forked child this succeeds and leaves `block` as it was.
VrampStatus vramp_free(const VrampPool *pool, uint64_t address, VrampBlock *block);

/// Call after any allocation, of either allocator, with no lock held: this may take the GIL.
void vramp_note_allocation(uint16_t gpu,
                           uint64_t stream,
                           uint64_t address,
                           uint64_t bytes,
                           bool is_trial);

/// Call before any free, while no other thread can have been given the address.
void vramp_note_free(uint64_t address);

/// Whether this process was forked after CUDA had started. If so, any lock may be stuck.
bool vramp_is_forked();

VrampStatus vramp_lookup(const VrampPool *pool, uint64_t address, VrampBlock *block);

VrampStatus vramp_record_stream(const VrampPool *pool,
                                uint64_t address,
                                uint16_t gpu,
                                uint64_t stream);

/// `after_trial`: the caller is cuDNN's autotuning, which does this after each new shape.
VrampStatus vramp_empty_cache(const VrampPool *pool, bool after_trial);

/// How much workspace cuDNN's autotuning may try. `recent` has the thread's last allocations.
VrampStatus vramp_trial_workspace(const VrampPool *pool,
                                  const uint64_t (*recent)[VRAMP_RECENT_BLOCKS],
                                  uint64_t *bytes);

VrampStatus vramp_set_fraction(const VrampPool *pool, double fraction);

/// Lets the GPU `peer` reach this pool's blocks, and those received from other processes.
VrampStatus vramp_add_peer(const VrampPool *pool, uint16_t peer);

/// Whether the pool is bound by a reservation or a limit, which `cudaMalloc` would not respect.
bool vramp_has_terms(const VrampPool *pool);

/// How many more bytes the pool's cap and the job's limit allow.
VrampStatus vramp_room(const VrampPool *pool, uint64_t *bytes);

/// Stands in for `cudaMalloc`, within the job's reservation and limit.
VrampStatus vramp_create_segment(const VrampPool *pool, uint64_t bytes, uint64_t *base);

VrampStatus vramp_destroy_segment(const VrampPool *pool, uint64_t base);

/// Call before a graph's capture begins, and after it has ended.
VrampStatus vramp_count_capture(bool begins);

VrampStatus vramp_set_outside(const VrampPool *pool, const VrampOutside *outside);

VrampStatus vramp_stats(const VrampPool *pool, VrampStats *stats);

VrampStatus vramp_reset_peaks(const VrampPool *pool);

VrampStatus vramp_reset_totals(const VrampPool *pool);

/// Counts a failed request, and leaves the error's text in `vramp_message`.
VrampStatus vramp_out_of_memory(const VrampPool *pool, uint64_t bytes);

/// Starts or stops collecting notes.
VrampStatus vramp_set_journal(const VrampPool *pool, bool enabled);

/// Shows the notes collected since the last call, in order.
VrampStatus vramp_take_notes(const VrampPool *pool, VrampVisitor visit, void *context);

/// Shows every segment and block, by address.
VrampStatus vramp_layout(const VrampPool *pool, VrampVisitor visit, void *context);

/// Lets other processes open a block until it is freed. It lies `offset` bytes into what they map.
VrampStatus vramp_share(const VrampPool *pool,
                        uint64_t address,
                        uint8_t (*handle)[VRAMP_HANDLE_BYTES],
                        uint64_t *offset);

/// Whether a handle of the right size is one of ours.
bool vramp_is_handle(const uint8_t (*handle)[VRAMP_HANDLE_BYTES]);

/// Maps another process's block for use on `gpu`, whose pool may be null.
VrampStatus vramp_open_shared(uint16_t gpu,
                              const VrampPool *pool,
                              const uint8_t (*handle)[VRAMP_HANDLE_BYTES],
                              uint64_t *base);

VrampStatus vramp_close_shared(uint64_t base);

}  // extern "C"
