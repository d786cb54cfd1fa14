//! The phrases by which each memory failure is known, in reduced text.

use crate::failure::{Kind, Sign};

pub(super) const PHRASES: &[(&str, Sign)] = &[
    ("outofmemory.triedtoallocate", Sign::Allocator),
    ("error:cudaoutofmemory", Sign::Allocator),
    ("error:hipoutofmemory", Sign::Allocator),
    ("wouldexceedallowedmemory", Sign::Allocator),
    ("!!!allocationondevice", Sign::Allocator),
    ("error:allocationondevice", Sign::Allocator),
    ("mpsbackendoutofmemory", Sign::Mps),
    ("invalidbuffersize:", Sign::Mps),
    ("nvml_success==", Sign::HiddenByNvml),
    ("cudaerror:outofmemory", Sign::Runtime),
    ("hiperror:outofmemory", Sign::Runtime),
    ("drivererror:outofmemory", Sign::Runtime),
    ("runtimeerror(2):outofmemory", Sign::Runtime),
    ("[cuda]:outofmemory", Sign::Runtime),
    ("cuda_error_out_of_memory", Sign::Runtime),
    ("cudaerrormemoryallocation", Sign::Runtime),
    ("cudaerror:invalidargument", Sign::Pinned),
    ("_status_alloc_failed", Sign::Library),
    ("cufft_alloc_failed", Sign::Library),
    ("device_allocation_failed", Sign::Library),
    ("cudafailureoutofmemory", Sign::Library),
    ("cudafailure2outofmemory", Sign::Library),
    ("failedtocudacalloc", Sign::Library),
    ("cublas_status_not_initialized", Sign::LibraryPerhaps),
    ("cudnn_status_not_initialized", Sign::LibraryPerhaps),
    ("findavalidcudnnalgorithm", Sign::LibraryPerhaps),
    ("wasunabletofindanengine", Sign::LibraryPerhaps),
    ("defaultcpuallocator:", Sign::HostRefused),
    ("errno12]cannotallocatememory", Sign::HostRefused),
    ("memoryerror:unabletoallocate", Sign::HostRefused),
    ("std::bad_alloc", Sign::HostRefused),
    ("outofmemory:kill", Sign::OomKiller),
    ("oom-killevent", Sign::OomKiller),
    ("oom_killevent", Sign::OomKiller),
    (":oomkilled", Sign::OomKiller),
    ("noderunninglowonmemory", Sign::OomKiller),
    ("killedbysignal:killed", Sign::Killed),
    ("exitcode:-9", Sign::Killed),
    ("signal9(sigkill)", Sign::Killed),
    ("withsignalsigkill", Sign::Killed),
    ("signals.sigkill:9", Sign::Killed),
    ("killedbysignal:buserror", Sign::SharedMemory),
    ("insufficientsharedmemory", Sign::SharedMemory),
    ("unabletowritetofile</torch_", Sign::SharedMemory),
    ("unabletoallocatesharedmemory", Sign::SharedMemory),
    ("whilecreatingsharedmemorysegment", Sign::SharedMemory),
    ("winerror1455", Sign::CommitLimit),
    ("pagingfileistoosmall", Sign::CommitLimit),
    ("errorcode:<1455>", Sign::CommitLimit),
];

/// Settles what a phrase means from the text around it, or finds that it is no failure.
/// `message` starts with the phrase.
pub(super) fn confirm(sign: Sign, before: &[u8], message: &[u8]) -> Option<(Sign, Kind)> {
    let has = |text: &[u8], word: &str| memchr::memmem::find(text, word.as_bytes()).is_some();
    let near = &message[..message.len().min(400)];
    let pinning =
        || ["pin_memory(", "pin_memory=true", "pinmemorythread"].iter().any(|w| has(before, w));
    let kind = match sign {
        Sign::Allocator if before.ends_with(b"hip") || message.starts_with(b"error:hip") => {
            Kind::HipOom
        }
        Sign::Allocator if before.ends_with(b"xpu") => Kind::XpuOom,
        Sign::Allocator => Kind::CudaOom,
        Sign::HiddenByNvml if has(near, "cudacachingallocator") => Kind::CudaOom,
        Sign::Runtime | Sign::Pinned if pinning() => {
            return Some((Sign::Pinned, Kind::CudaRuntimeOom));
        }
        Sign::HiddenByNvml | Sign::Pinned => return None,
        Sign::Mps => Kind::MpsOom,
        Sign::Runtime => Kind::CudaRuntimeOom,
        Sign::Library | Sign::LibraryPerhaps => Kind::LibraryAllocFailed,
        Sign::HostRefused | Sign::OomKiller | Sign::Killed => Kind::HostOom,
        Sign::SharedMemory => Kind::ShmExhausted,
        Sign::CommitLimit => Kind::WindowsCommitLimit,
    };
    Some((sign, kind))
}
