//! Which of the job's processes have a context on which GPU. This never starts CUDA.

use std::collections::BTreeMap;

use vramp_cuda::Usage;
use vramp_trace::host::Context;

use super::family::threads;
use super::footprint::Mappings;
use vramp_system::memory::read;

/// The kernel gives the first namespace of process ids this fixed number.
const HOSTS_NAMESPACE: &str = "pid:[4026531836]";

/// `None` where NVML is missing.
pub(super) fn find(pids: &[u32]) -> Option<BTreeMap<u32, Vec<Context>>> {
    let cards = Usage::of_all()?;
    let namespace = std::fs::read_link("/proc/self/ns/pid");
    let ids_agree = namespace.is_ok_and(|name| name.as_os_str() == HOSTS_NAMESPACE);
    let mut found = BTreeMap::<u32, Vec<Context>>::new();
    for (gpu, usage) in &cards {
        let listed = usage.processes.iter().filter(|(pid, _)| pids.contains(pid));
        // In a container, the host's id for a stranger may be ours for a worker.
        for (&pid, &bytes) in listed.filter(|(pid, _)| ids_agree || has_thread(**pid, "cuda")) {
            found.entry(pid).or_default().push(Context { gpu: Some(*gpu), bytes: Some(bytes) });
        }
    }
    if found.is_empty() {
        // NVML may know them by other ids, or list nobody. A fork inherits no threads.
        let has_context = |pid: &&u32| {
            has_thread(**pid, "cuda-EvtHandlr") && Mappings::read(**pid).is_some_and(|m| m.has_gpu)
        };
        let unknown = Context { gpu: None, bytes: None };
        found.extend(pids.iter().filter(has_context).map(|&pid| (pid, vec![unknown])));
    }
    Some(found)
}

/// The driver names the threads that it starts.
fn has_thread(pid: u32, prefix: &str) -> bool {
    threads(pid)
        .any(|thread| read(thread.join("comm")).is_some_and(|name| name.starts_with(prefix)))
}
