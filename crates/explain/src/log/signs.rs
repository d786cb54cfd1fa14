//! The phrases by which each memory failure is known, in reduced text.

use crate::failure::{Kind, Sign};

/// Keep these to 64: beyond that the search can't use SIMD, and takes several times as long.
pub(super) const PHRASES: &[(&str, Sign)] = &[
    ("outofmemory.triedtoallocate", Sign::Allocator),
    ("cudaoutofmemory", Sign::Allocator),
    ("hipoutofmemory", Sign::Allocator),
    ("xpuoutofmemory", Sign::Allocator),
    ("ur_result_error_out_of_device_memory", Sign::Allocator),
    ("wouldexceedallowedmemory", Sign::Allocator),
    ("allocationondevice", Sign::Allocator),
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
    ("outofmemoryallocating", Sign::Library),
    ("resource_exhausted:outofmemory", Sign::Library),
    ("oomwhenallocatingtensor", Sign::Library),
    ("cublas_status_not_initialized", Sign::LibraryPerhaps),
    ("cudnn_status_not_initialized", Sign::LibraryPerhaps),
    ("findavalidcudnnalgorithm", Sign::LibraryPerhaps),
    ("wasunabletofindanengine", Sign::LibraryPerhaps),
    ("defaultcpuallocator:", Sign::HostRefused),
    ("errno12]cannotallocatememory", Sign::HostRefused),
    ("cannotallocatememory(12)", Sign::HostRefused),
    ("memoryerror:unabletoallocate", Sign::HostRefused),
    ("std::bad_alloc", Sign::HostRefused),
    ("outofmemory:kill", Sign::OomKiller),
    ("oom-killevent", Sign::OomKiller),
    ("oom_killevent", Sign::OomKiller),
    (":oomkilled", Sign::OomKiller),
    ("noderunninglowonmemory", Sign::OomKiller),
    ("killedbysignal:killed", Sign::Killed),
    ("exitcode:-9", Sign::Killed),
    ("exitcode-9", Sign::Killed),
    ("returncode=-9", Sign::Killed),
    ("exitcode137", Sign::Killed),
    ("signal9(sigkill)", Sign::Killed),
    ("withsignalsigkill", Sign::Killed),
    ("signals.sigkill:9", Sign::Killed),
    ("killedbysignal:buserror", Sign::SharedMemory),
    ("insufficientsharedmemory", Sign::SharedMemory),
    ("unabletowritetofile</torch_", Sign::SharedMemory),
    ("unabletoallocatesharedmemory", Sign::SharedMemory),
    ("whilecreatingsharedmemorysegment", Sign::SharedMemory),
    ("failedtoextend/dev/shm", Sign::SharedMemory),
    ("winerror1455", Sign::CommitLimit),
    ("pagingfileistoosmall", Sign::CommitLimit),
    ("errorcode:<1455>", Sign::CommitLimit),
    // Last, so that the longer phrases which start with it win.
    ("killed", Sign::Killed),
];

/// A phrase where it was found.
pub(super) struct Context<'a> {
    pub phrase: &'a str,
    pub before: &'a [u8],
    /// Starts with the phrase.
    pub message: &'a [u8],
    /// The phrase's own line, before it and after it.
    pub line: (&'a [u8], &'a [u8]),
}

fn has(text: &[u8], word: &str) -> bool {
    memchr::memmem::find(text, word.as_bytes()).is_some()
}

impl Context<'_> {
    /// Whether a phrase that also turns up in hints and in ordinary talk is an error here.
    fn is_error(&self) -> bool {
        let (left, right) = self.line;
        let after = &self.message[self.phrase.len()..];
        let is_alone = left.is_empty() && matches!(right, [] | [b'.']);
        let is_reported =
            ["error:", "!!!", "message:"].iter().any(|lead| self.before.ends_with(lead.as_bytes()));
        match self.phrase {
            "cudaoutofmemory" | "hipoutofmemory" | "xpuoutofmemory" => {
                is_alone || is_reported || after.starts_with(b".tried")
            }
            "allocationondevice" => {
                is_alone || is_reported || has(&after[..after.len().min(16)], "wouldexceed")
            }
            // A shell's report: the word alone, or after the script's line and a process id.
            "killed" => {
                is_alone || has(left, ":line") && left.last().is_some_and(u8::is_ascii_digit)
            }
            "nvml_success==" => has(&after[..after.len().min(400)], "cudacachingallocator"),
            _ => true,
        }
    }

    /// Decides what the phrase means from the text around it, or finds that it is no failure.
    pub fn confirm(&self, sign: Sign) -> Option<(Sign, Kind)> {
        let pinning = ["pin_memory(", "pin_memory=true", "pinmemorythread"];
        let kind = match sign {
            _ if !self.is_error() => return None,
            Sign::Allocator if self.phrase.starts_with("hip") => Kind::HipOom,
            Sign::Allocator if self.phrase.starts_with("xpu") || self.phrase.starts_with("ur_") => {
                Kind::XpuOom
            }
            Sign::Allocator | Sign::HiddenByNvml => Kind::CudaOom,
            Sign::Runtime | Sign::Pinned if pinning.iter().any(|word| has(self.before, word)) => {
                return Some((Sign::Pinned, Kind::CudaRuntimeOom));
            }
            Sign::Pinned => return None,
            Sign::Mps => Kind::MpsOom,
            Sign::Runtime => Kind::CudaRuntimeOom,
            Sign::Library | Sign::LibraryPerhaps => Kind::LibraryAllocFailed,
            Sign::HostRefused | Sign::OomKiller | Sign::Killed => Kind::HostOom,
            Sign::SharedMemory => Kind::ShmExhausted,
            Sign::CommitLimit => Kind::WindowsCommitLimit,
        };
        Some((sign, kind))
    }
}
