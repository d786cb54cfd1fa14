//! Which of the job's processes have a context on which GPU. This never starts CUDA.

use vramp_cuda::Usage;
use vramp_system::memory::read;
use vramp_system::process::threads;
use vramp_trace::host::{Context, Process};

use crate::footprint::Mappings;

/// The kernel gives the first namespace of process ids this fixed number.
const HOSTS_NAMESPACE: &str = "pid:[4026531836]";

pub(crate) fn fill_in(mut processes: Vec<&mut Process>) {
    let Some(cards) = Usage::of_all() else { return };
    let namespace = std::fs::read_link("/proc/self/ns/pid");
    let ids_agree = namespace.is_ok_and(|name| name.as_os_str() == HOSTS_NAMESPACE);
    for Process { pid, contexts, .. } in processes.iter_mut().map(|process| &mut **process) {
        let listed = cards.iter().filter_map(|(gpu, usage)| {
            Some(Context { gpu: Some(*gpu), bytes: Some(*usage.processes.get(pid)?) })
        });
        // In a container, the host's id for a stranger may be ours for a worker.
        *contexts = listed.filter(|_| ids_agree || has_thread(*pid, "cuda")).collect();
    }
    if processes.iter().all(|process| process.contexts.is_empty()) {
        // NVML may know them by other ids, or list nobody. A fork inherits no threads.
        processes
            .retain(|it| has_thread(it.pid, "cuda-EvtHandlr") && Mappings::read(it.pid).has_gpu);
        processes.iter_mut().for_each(|it| it.contexts.push(Context { gpu: None, bytes: None }));
    }
}

/// The driver names the threads that it starts.
fn has_thread(pid: u32, prefix: &str) -> bool {
    threads(pid).filter_map(|thread| read(thread.join("comm"))).any(|name| name.starts_with(prefix))
}
