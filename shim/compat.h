// Every test of torch's version. VRAMP_TORCH is 100 times its major version plus its minor version.
#pragma once

#if VRAMP_TORCH < 208
#error "vramp needs torch 2.8 or later"
#endif

// The allocator's interface.
#define VRAMP_HAS_GENERIC_POOL_ID (VRAMP_TORCH >= 209)
#define VRAMP_HAS_SEGMENT_SIZES (VRAMP_TORCH >= 210)
#define VRAMP_HAS_USER_METADATA (VRAMP_TORCH >= 210)
#define VRAMP_HAS_SHARED_POOL_SOURCE (VRAMP_TORCH >= 211)
#define VRAMP_HAS_REVOCABLE_USE_ON_OOM (VRAMP_TORCH >= 211)
#define VRAMP_HAS_HISTORY_FILTERS (VRAMP_TORCH >= 211)
#define VRAMP_HAS_REJECTION_OBSERVER (VRAMP_TORCH >= 212)
#define VRAMP_HAS_POINTER_CONTEXT (VRAMP_TORCH >= 212)
#define VRAMP_HAS_CAPTURE_MARKS (VRAMP_TORCH >= 213)
#define VRAMP_HAS_ALLOCATE_WITH_ADDRESS (VRAMP_TORCH >= 213)
#define VRAMP_HAS_ANNOTATIONS (VRAMP_TORCH >= 214)
#define VRAMP_HAS_SEGMENT_RESTORE (VRAMP_TORCH >= 216)

#if VRAMP_HAS_HISTORY_FILTERS
#define VRAMP_WITH_HISTORY_FILTERS(...) , __VA_ARGS__
#else
#define VRAMP_WITH_HISTORY_FILTERS(...)
#endif

// A storage's second reference keeps its Python object alive, so making one can take the GIL.
#define VRAMP_HAS_PYTHON_REFCOUNT (VRAMP_TORCH >= 210)
// A storage can have a function that is called before its data is next written.
#define VRAMP_HAS_MATERIALIZER (VRAMP_TORCH >= 213)
