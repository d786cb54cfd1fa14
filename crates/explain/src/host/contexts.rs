//! Which GPU contexts are in the wrong place.

use vramp_trace::host::{Context, Process, Sample};

/// The contexts of ranks that are on several GPUs, where one is some other rank's only GPU.
///
/// Ranks that all share one GPU, or that each have several of their own, do so on purpose.
pub fn strays(sample: &Sample) -> Vec<(&Process, Context)> {
    let ranks =
        || sample.processes.iter().filter(|process| process.rank.is_some() && !process.worker);
    let is_anothers = |visitor: &Process, gpu: u32| {
        ranks().any(|owner| {
            owner.rank != visitor.rank
                && matches!(owner.contexts[..], [only] if only.gpu == Some(gpu))
        })
    };
    let visitors = ranks().filter(|process| process.contexts.len() > 1);
    let held = visitors.flat_map(|process| process.contexts.iter().map(move |&on| (process, on)));
    held.filter(|(process, on)| on.gpu.is_some_and(|gpu| is_anothers(process, gpu))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes each rank's GPUs, and returns the ranks that stray, and where to.
    fn stray(gpus: &[&[u32]]) -> Vec<(u32, u32)> {
        let process = |(rank, gpus): (u32, &&[u32])| Process {
            rank: Some(rank),
            contexts: gpus.iter().map(|&gpu| Context { gpu: Some(gpu), bytes: Some(1) }).collect(),
            ..Process::default()
        };
        let sample =
            Sample { processes: (0..).zip(gpus).map(process).collect(), ..Sample::default() };
        strays(&sample).iter().map(|(who, on)| (who.rank.unwrap(), on.gpu.unwrap())).collect()
    }

    #[test]
    fn only_a_visit_to_another_ranks_gpu_is_astray() {
        assert_eq!(stray(&[&[0], &[0, 1], &[0, 2]]), [(1, 0), (2, 0)]);
        assert_eq!(stray(&[&[0], &[1]]), []);
        assert_eq!(stray(&[&[0], &[0]]), []);
        assert_eq!(stray(&[&[0, 1], &[2, 3]]), []);
        assert_eq!(stray(&[&[0, 1], &[0, 1]]), []);
    }
}
