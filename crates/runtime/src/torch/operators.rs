//! What each of PyTorch's operators may do with its tensors' addresses.

/// These namespaces' kernels are known to use their tensors only on the current stream, to forget
/// the addresses, and to declare what they write. Their libraries are in folders of the same names.
pub(crate) const TRUSTED: [&str; 9] = [
    "bitsandbytes",
    "flash_attn",
    "flash_attn_3",
    "inductor",
    "prims",
    "torchao",
    "torchaudio",
    "torchvision",
    "xformers",
];

/// These touch no data, though they take a tensor and return no view of it.
const NO_DATA: [&str; 5] = ["_unsafe_view", "record_stream", "set_", "set_data", "is_set_to"];

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VrampKind {
    /// It is not hooked: it touches no data, or only through calls that are seen.
    Unseen,
    /// One of PyTorch's own kernels. The operators that it calls touch only its own tensors.
    Builtin,
    /// One of those that can be called again, to make its output anew.
    Replayable,
    /// It queues kernels, and may use the tensors of the operators that it calls until it returns.
    Trusted,
    /// It may keep the address of any tensor that it sees.
    Unknown,
    Collective,
}

/// `is_python`: all its kernels are written in Python.
pub fn kind_of(name: &str, is_python: bool) -> VrampKind {
    match name.split_once("::").unwrap_or_default() {
        ("aten", name)
            if NO_DATA.contains(&name) || name.starts_with("new_") || name.ends_with("_like") =>
        {
            VrampKind::Unseen
        }
        // Its result shares its argument's block, which pins that.
        ("aten", "_lazy_clone") => VrampKind::Unknown,
        ("aten", _) if vramp_pager::is_replayable(name) => VrampKind::Replayable,
        ("aten", _) => VrampKind::Builtin,
        (namespace, _) if TRUSTED.contains(&namespace) => VrampKind::Trusted,
        (namespace, _) if namespace.contains("c10d") || namespace == "symm_mem" => {
            VrampKind::Collective
        }
        _ if is_python => VrampKind::Unseen,
        _ => VrampKind::Unknown,
    }
}
