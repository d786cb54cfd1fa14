//! What to say about a failure: one sentence on its cause, and what to do.

use vramp_base::Size;

use crate::failure::{Cause, Figures, Kind, Sign, USUAL_CONTEXT};

const LOOK_AT_THE_CARD: &str =
    "Watch `nvidia-smi` just before the failure, to see how full the card is and who holds it.";
const FEWER_WORKERS: &str = "Lower the DataLoader's num_workers or prefetch_factor: each worker \
                             has its own copy of the dataset's Python objects, and its own \
                             batches in flight.";
const SMALLER_STEP: &str = "Make each step smaller: lower the batch size or sequence length, and \
                            accumulate gradients to keep the same effective batch. Activation \
                            checkpointing and bf16 also cut activations.";

pub(crate) fn give(
    sign: Sign,
    kind: Kind,
    cause: Cause,
    figures: &Figures,
) -> (String, Vec<String>) {
    let of_size = figures.requested.map(|bytes| format!(" of {}", Size(bytes))).unwrap_or_default();
    let (summary, advice): (String, &[&str]) = match sign {
        Sign::Allocator => return for_allocator(kind, cause, figures),
        Sign::Mps => return for_mps(cause, figures),
        Sign::HiddenByNvml => (
            "PyTorch ran out of GPU memory, and then failed while asking NVML for the figures of \
             its message. That happens on MIG slices and Jetson boards."
                .into(),
            &[
                "Treat it as an ordinary out-of-memory error, within the slice's memory.",
                SMALLER_STEP,
            ],
        ),
        Sign::Runtime => (
            "The driver refused memory to something other than PyTorch's allocator, such as a new \
             context or a kernel being loaded. The message has no figures to say why."
                .into(),
            &[
                LOOK_AT_THE_CARD,
                "At start-up, another job probably fills the card, or every rank is using GPU 0: \
                 call torch.cuda.set_device(local_rank) first.",
                "Pinned host memory gives the same message: try pin_memory=False.",
            ],
        ),
        Sign::Pinned => (
            "Pinning host memory seems to have failed. That is RAM, and not the GPU's memory."
                .into(),
            &["Pin less at once, or set pin_memory=False. WSL limits how much can be pinned."],
        ),
        Sign::Library => (
            format!(
                "A library's own allocation{of_size} failed, outside PyTorch's allocator. The \
                 message does not say who holds the rest."
            ),
            &[
                LOOK_AT_THE_CARD,
                "If PyTorch's cache fills the card, use the library once before training, or \
                 leave it room with torch.cuda.set_per_process_memory_fraction(0.9).",
            ],
        ),
        Sign::LibraryPerhaps => (
            "A GPU library could not start, or found no algorithm. A full card does that, but so \
             do other faults, and the message has no figures."
                .into(),
            &[
                "Halve the batch size. If that cures it, it was memory.",
                "If not, run with CUDA_LAUNCH_BLOCKING=1 to find an earlier fault, such as an \
                 index out of range, and check that no other CUDA or cuDNN is on LD_LIBRARY_PATH.",
            ],
        ),
        Sign::HostRefused => (
            format!(
                "The host refused an allocation{of_size}. That is RAM, and not the GPU's memory."
            ),
            &[
                FEWER_WORKERS,
                "Check `free -h`, `ulimit -v`, and the job's or container's memory limit.",
            ],
        ),
        Sign::OomKiller => (
            "The process was killed because the host, or its container, ran out of RAM. The GPU's \
             memory is not involved."
                .into(),
            &[
                FEWER_WORKERS,
                "Ask for more RAM, and load checkpoints with torch.load(path, mmap=True).",
            ],
        ),
        Sign::Killed => (
            "A process got SIGKILL. That is usually the kernel, when the host runs out of RAM, \
             but a scheduler or a person can send it too. A full GPU never does."
                .into(),
            &[
                "Confirm it with `dmesg -T | grep -i 'killed process'`, or in the scheduler's log.",
                FEWER_WORKERS,
            ],
        ),
        Sign::SharedMemory => (
            "Shared memory (/dev/shm), through which workers pass their batches, is full. The \
             GPU's memory is not involved."
                .into(),
            &[
                "Check `df -h /dev/shm`. Docker gives 64 MiB by default: pass --shm-size=8g.",
                FEWER_WORKERS,
            ],
        ),
        Sign::CommitLimit => (
            "Windows reached its commit limit, which is RAM plus the page file. Every process \
             that imports torch commits gigabytes."
                .into(),
            &["Lower the DataLoader's num_workers, or enlarge the page file."],
        ),
    };
    (summary, advice.iter().map(|&line| line.to_owned()).collect())
}

fn for_allocator(kind: Kind, cause: Cause, figures: &Figures) -> (String, Vec<String>) {
    let size = |bytes: Option<u64>| Size(bytes.unwrap_or(0));
    let [requested, capacity, free, allocated] =
        [figures.requested, figures.capacity, figures.free, figures.allocated].map(size);
    let unallocated = Size(figures.unallocated());
    let shortfall = requested.0.saturating_sub(free.0);
    let outside = figures.outside();
    let (own, others, count, unattributed) = outside
        .map_or((0, 0, 0, 0), |o| (o.own.unwrap_or(0), o.others, o.other_count, o.unattributed));

    let mut advice = Vec::new();
    let summary = match cause {
        Cause::TooBigForDevice => {
            advice.push(
                "Print the shapes in the last frame of the traceback. One tensor this large \
                 usually comes from unintended broadcasting, attention over a very long sequence, \
                 or a whole dataset in one batch. If it is intended, compute it in chunks."
                    .into(),
            );
            match (figures.requested, figures.capacity) {
                (Some(_), Some(_)) => {
                    format!("One tensor of {requested} is larger than the whole {capacity} card.")
                }
                (Some(_), None) => {
                    format!("One tensor of {requested} is larger than nearly any card.")
                }
                (None, _) => {
                    "The size asked for is absurd, so it was probably computed wrongly.".into()
                }
            }
        }
        Cause::MemoryCap => {
            advice.push(
                "Raise or remove torch.cuda.set_per_process_memory_fraction. A framework may have \
                 set it for you."
                    .into(),
            );
            let cap = size(figures.allowed);
            format!("The process reached its own cap of {cap}, while the card had {free} free.")
        }
        Cause::Fragmentation if figures.under_vramp => {
            advice.push(
                "Small long-lived tensors are pinning pages. Move results that you keep to the \
                 CPU, or into one tensor made beforehand."
                    .into(),
            );
            format!(
                "{unallocated} is held but unallocated, in pages and pools that are partly used."
            )
        }
        Cause::Fragmentation => {
            advice.push(match kind {
                Kind::CudaOom => format!(
                    "On Linux, `vramp run -- python ...` makes nearly all of that {unallocated} \
                     usable. So does PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, more or \
                     less."
                ),
                _ => "Set PYTORCH_ALLOC_CONF=expandable_segments:True.".into(),
            });
            format!(
                "PyTorch holds {unallocated} that no tensor uses, but in pieces smaller than \
                 {requested}."
            )
        }
        Cause::OutsideProcess => {
            advice.push(match others >= unattributed {
                true => "If that is someone else's job, wait for it, or choose another GPU with \
                         CUDA_VISIBLE_DEVICES."
                    .into(),
                false => "Find it with `nvidia-smi`. If that shows only this process, a library \
                          in it, such as JAX or TensorFlow, has taken the card: turn its \
                          preallocation off."
                    .to_owned(),
            });
            match count {
                1 if others >= unattributed => {
                    format!("Another process holds {} of the {capacity} card.", Size(others))
                }
                _ if others >= unattributed => {
                    format!("{count} other processes hold {} of the {capacity} card.", Size(others))
                }
                _ => format!(
                    "{} of the {capacity} card is held outside PyTorch's allocator.",
                    Size(others + unattributed)
                ),
            }
        }
        Cause::NonTorchMemory => {
            advice.push(
                "Look for another user of the GPU in this process: NCCL's buffers, many CUDA \
                 graphs, or JAX, TensorFlow, CuPy or ONNX Runtime."
                    .into(),
            );
            format!(
                "This process holds {} outside PyTorch's allocator, where under 1 GiB is usual.",
                Size(own)
            )
        }
        Cause::LiveTensors => {
            advice.push(SMALLER_STEP.into());
            advice.push(
                "For evaluation, use torch.no_grad(). If it fails only after many steps, look for \
                 tensors kept from each one, such as a loss without .item()."
                    .into(),
            );
            if allocated > capacity {
                format!(
                    "Tensors hold {allocated}, more than the {capacity} card: the driver has been \
                     spilling them to system RAM, which is slow, and has now run out of that too."
                )
            } else {
                format!(
                    "Tensors already hold {allocated} of the {capacity} card, and {requested} \
                     more does not fit."
                )
            }
        }
        _ if figures.free >= figures.requested && figures.requested.is_some() => {
            advice.push(
                "On Windows and WSL, GPU memory also counts against the host's commit limit: \
                 lower the DataLoader's num_workers, or enlarge the page file. Elsewhere, another \
                 process may have held the memory for just that moment."
                    .into(),
            );
            format!(
                "The figures don't explain this failure: {free} was free, and only {requested} \
                 was asked for."
            )
        }
        _ => {
            advice.push(
                "Find the whole message, which names the capacity and what was allocated.".into(),
            );
            advice.push(LOOK_AT_THE_CARD.into());
            "The GPU ran out of memory, but the figures that are here don't explain why.".into()
        }
    };

    // Lesser holders are worth naming when they would have covered this request.
    if count >= 2
        && others / (count as u64) < 3 * USUAL_CONTEXT / 2
        && others >= shortfall
        && shortfall > 0
    {
        advice.push(format!(
            "The {count} other processes, with {} in all, look like stray contexts of ranks or \
             workers. Call torch.cuda.set_device(local_rank) first, pass map_location to \
             torch.load, and keep workers off the GPU.",
            Size(others),
        ));
    } else if cause == Cause::LiveTensors && own + others + unattributed > 2 * USUAL_CONTEXT {
        advice.push(format!(
            "Another {} is outside PyTorch's allocator, where about 1 GiB is usual. `nvidia-smi` \
             shows whether a display or another program has it.",
            Size(own + others + unattributed),
        ));
    }
    (summary, advice)
}

fn for_mps(cause: Cause, figures: &Figures) -> (String, Vec<String>) {
    let [requested, allocated, other, allowed] =
        [figures.requested, figures.allocated, figures.other_allocations, figures.allowed]
            .map(|bytes| Size(bytes.unwrap_or(0)));
    let (summary, advice) = match cause {
        Cause::TooBigForDevice => (
            format!("One tensor of {requested} is more than Metal allows."),
            "Print the shapes in the last frame of the traceback, and compute it in chunks.",
        ),
        Cause::NonTorchMemory => (
            format!(
                "Metal's other allocations hold {other} of the {allowed} allowed, and tensors \
                 {allocated}."
            ),
            "MPS keeps a compiled graph for every shape. Pad inputs to a few sizes, and call \
             torch.mps.empty_cache() between steps.",
        ),
        Cause::LiveTensors => (
            format!(
                "Tensors hold {allocated} of the {allowed} allowed, and {requested} more does not \
                 fit."
            ),
            SMALLER_STEP,
        ),
        _ => (
            "MPS ran out of memory, but the figures that are here don't explain why.".into(),
            SMALLER_STEP,
        ),
    };
    (summary, vec![advice.into()])
}
